// The blocks that are mostly words.
import { format, formatChange } from "../format";
import type { Figure, Part, Verdict } from "../model";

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
            <dt title={label}>{label}</dt>
            <dd class={muted ? "value" : `value ${tone}`}>{text}</dd>
            <dd title={note}>{note}</dd>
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
        <article class="finding">
          <div class="share">
            {format(finding.share, "share")}
            <small>{finding.share_of}</small>
          </div>
          <div>
            <h3>{finding.title}</h3>
            {finding.place && <code class="place">{finding.place}</code>}
            <p>
              <Text text={finding.evidence} />
            </p>
          </div>
          <p class="advice">
            <b>Try</b> <Text text={finding.advice} />
          </p>
        </article>
      ))}
      <Notes notes={notes} />
    </section>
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
