// The blocks that are mostly words.
import { useContext } from "preact/hooks";
import { settingsOf, slug } from "../address";
import { format, formatChange } from "../format";
import type { Figure, Finding, Part, Verdict } from "../model";
import { Navigate } from "../navigation";

const SIGNS = { good: "✓", bad: "!", unknown: "?" };

const CODE = /(`[^`]+`|(?<=\s)--[a-z]+\b|(?<=[\s(])\w+=(?:True|False|\d+)\b)/;

/** Text in which `backticks` mark a command or a name. Flags and keyword arguments need none. */
export function Text({ text }: { text: string }) {
  return (
    <>{text.split(CODE).map((piece, i) => (i % 2 ? <code>{piece.replace(/^`|`$/g, "")}</code> : piece))}</>
  );
}

export function Notes({ notes, warning }: { notes: string[]; warning?: boolean }) {
  if (!notes.length) return null;
  return (
    <div class={warning ? "notes warning" : "notes"} role="note">
      {notes.map((note) => (
        <p>
          <Text text={note} />
        </p>
      ))}
    </div>
  );
}

export function Empty({ title, notes }: { title: string; notes: string[] }) {
  return (
    <section class="card empty">
      <h2>{title}</h2>
      <Notes notes={notes} />
    </section>
  );
}

export function Facts({ facts }: { facts: [string, string][] }) {
  return (
    <dl class="facts">
      {facts.map(([name, value]) => (
        <>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </>
      ))}
    </dl>
  );
}

export function Figures({ figures }: { figures: Figure[] }) {
  return (
    <dl class="figures">
      {figures.map(({ label, value, unit, note, worse, muted }) => {
        const [text, tone] = worse && value ? formatChange(value, unit, worse) : [format(value, unit), ""];
        return (
          <div>
            <dt>{label}</dt>
            <dd class={muted ? "value" : `value ${tone}`}>{text}</dd>
            <dd>{note}</dd>
          </div>
        );
      })}
    </dl>
  );
}

export function VerdictBlock({ tone, headline, notes, findings }: Verdict) {
  return (
    <section class={`card verdict ${tone}`} aria-label="Verdict">
      <div class="headline">
        <span class="sign" aria-hidden="true">
          {SIGNS[tone]}
        </span>
        <h2>{headline}</h2>
      </div>
      {findings.map((finding) => (
        <FindingBlock {...finding} />
      ))}
      <Notes notes={notes} />
    </section>
  );
}

function FindingBlock({ kind, title, share, share_of, place, evidence, advice, more }: Finding) {
  const { open } = useContext(Navigate);
  const follow = ({ view, card = view, search, last }: NonNullable<Finding["more"]>) =>
    open(view, {
      // An earlier zoom or search could hide what the finding is about.
      ...Object.fromEntries(Object.keys(settingsOf(slug(view))).map((key) => [key, ""])),
      ...(search && { [`${slug(card)}.search`]: search }),
      ...(last && { last }),
    });
  return (
    <article class="finding">
      {share === null ? (
        <div class="share ending">{kind.replaceAll("-", " ")}</div>
      ) : (
        <div class="share">
          {format(share, "share")}
          <small>{share_of}</small>
        </div>
      )}
      <div>
        {title && <h3>{title}</h3>}
        {place && <code class="place">{place}</code>}
        <p>
          <Text text={evidence} />{" "}
          {more && (
            <button class="link" onClick={() => follow(more)}>
              Show in {more.view} →
            </button>
          )}
        </p>
      </div>
      <p class="advice">
        <b>Try</b> <Text text={advice} />
      </p>
    </article>
  );
}

export function Swatch({ color }: { color: string }) {
  return <i class="swatch" style={{ background: `var(--${color})` }} />;
}

export function Legend({ parts }: { parts: Part[] }) {
  return (
    <div class="legend">
      {parts.map((part) => (
        <span>
          <Swatch color={part.color} />
          {part.label}
        </span>
      ))}
    </div>
  );
}
