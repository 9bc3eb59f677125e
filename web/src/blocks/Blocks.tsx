import { useContext, useErrorBoundary, useState } from "preact/hooks";
import type { Block, Card, Choice } from "../model";
import { OpenView } from "../navigation";
import { TimelineBlock } from "../timeline/TimelineBlock";
import { FlameBlock } from "./Flame";
import { HeatmapBlock } from "./Heatmap";
import { LinesBlock } from "./Lines";
import { Empty, Facts, Figures, Notes, Text, VerdictBlock } from "./Prose";
import { StepsBlock } from "./Steps";
import { TableBlock } from "./Table";

const MOST_BUTTONS = 5;

export function Blocks({ blocks }: { blocks: Block[] }) {
  return (
    <>
      {blocks.map((block) => (
        <Guarded block={block} />
      ))}
    </>
  );
}

/** A block that fails takes nothing else with it. */
function Guarded({ block }: { block: Block }) {
  const [error] = useErrorBoundary((error) => console.error(error));
  return error ? <Notes notes={[`This part could not be drawn: ${error}`]} warning /> : <Any block={block} />;
}

function Any({ block }: { block: Block }) {
  switch (block.type) {
    case "beside":
      return (
        <div class="beside">
          <Blocks blocks={block.blocks} />
        </div>
      );
    case "card":
      return <CardBlock {...block} />;
    case "choice":
      return <ChoiceBlock {...block} />;
    case "empty":
      return <Empty {...block} />;
    case "facts":
      return <Facts {...block} />;
    case "figures":
      return <Figures {...block} />;
    case "flame":
      return <FlameBlock flame={block} />;
    case "heatmap":
      return <HeatmapBlock map={block} />;
    case "lines":
      return <LinesBlock lines={block} />;
    case "notes":
      return <Notes {...block} />;
    case "steps":
      return <StepsBlock steps={block} />;
    case "table":
      return <TableBlock table={block} />;
    case "timeline":
      return <TimelineBlock timeline={block} />;
    case "verdict":
      return <VerdictBlock {...block} />;
  }
}

function CardBlock({ title, about, more, blocks }: Card) {
  const open = useContext(OpenView);
  return (
    <section class="card" aria-label={title}>
      <div class="card-head">
        <h2>{title}</h2>
        <p>
          <Text text={about ?? ""} />
        </p>
        {more && (
          <button class="link" onClick={() => open(more)}>
            {more} →
          </button>
        )}
      </div>
      <Blocks blocks={blocks} />
    </section>
  );
}

function ChoiceBlock({ label, options }: Choice) {
  const [chosen, choose] = useState(0);
  return (
    <>
      {options.length > MOST_BUTTONS ? (
        <label class="choice">
          {label}
          <select value={chosen} onChange={(event) => choose(event.currentTarget.selectedIndex)}>
            {options.map((option, i) => (
              <option value={i}>{option.label}</option>
            ))}
          </select>
        </label>
      ) : (
        <div class="choice segments" role="group" aria-label={label}>
          {options.map((option, i) => (
            <button aria-pressed={i === chosen} onClick={() => choose(i)}>
              {option.label}
            </button>
          ))}
        </div>
      )}
      <Blocks key={chosen} blocks={options[chosen].blocks} />
    </>
  );
}
