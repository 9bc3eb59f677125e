import { useContext, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { type Point, type Tip, Tooltip } from "../blocks/Tooltip";
import { clamp, prepare, useSize } from "../canvas";
import { format } from "../format";
import type { Timeline } from "../model";
import { ThemeContext } from "../theme";
import { describeCounter, describeSlice } from "./describe";
import { AXIS, draw } from "./draw";
import { bandAt, bandsOf, foldedRows, neighbour, ROW, type Slice, sliceAt, topOf, unpack } from "./layout";
import { useZoom } from "./zoom";

const GUTTER = 208;

export function TimelineBlock({ timeline }: { timeline: Timeline }) {
  const { length, stops } = timeline;
  const scroller = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const theme = useContext(ThemeContext);
  const size = useSize(scroller);
  const width = size.width - GUTTER;
  const [x, show] = useZoom(canvas, width, length, stops[0] ? [stops[0].start, stops[0].end] : [0, length]);
  const [switched, setSwitched] = useState(new Set<object>());
  const [scrolled, setScrolled] = useState(0);
  const [selected, setSelected] = useState<Slice>();
  const [hovered, setHovered] = useState<Point & { tip: Tip }>();
  const [query, setQuery] = useState("");
  const levels = useMemo(() => unpack(timeline), [timeline]);
  const bands = useMemo(() => bandsOf(timeline, levels, switched), [switched]);
  const [matching, matches] = useMemo(() => {
    if (!query) return [];
    const labels = new Set(timeline.labels.filter(([name]) => name.toLowerCase().includes(query)));
    const slices = [...levels.values()].flat(2).filter((slice) => labels.has(slice.label));
    return [labels, slices.sort((a, b) => a.start - b.start)] as const;
  }, [query]);
  const [from, to] = x.domain();

  useLayoutEffect(() => {
    if (width <= 0) return;
    const context = prepare(canvas.current!, width, size.height);
    draw(context, { bands, x, scrolled, height: size.height, theme, selected, matching });
  }, [from, to, size, bands, scrolled, theme, selected, matching]);

  useLayoutEffect(() => {
    const top = selected && topOf(bands, selected);
    const box = scroller.current!;
    if (top !== undefined) box.scrollTop = clamp(box.scrollTop, top + ROW + AXIS + 4 - size.height, top);
  }, [selected]);

  const toggle = (key: object) => {
    const next = new Set(switched);
    if (!next.delete(key)) next.add(key);
    setSwitched(next);
  };
  const zoomBy = (factor: number) => {
    const centre =
      selected && selected.start >= from && selected.start <= to ? selected.start : (from + to) / 2;
    show(centre - (centre - from) / factor, centre + (to - centre) / factor);
  };
  const panBy = (share: number) => show(from + share * (to - from), to + share * (to - from));
  const frame = ({ start, end }: Slice, margin = 0.1) =>
    show(start - margin * (end - start), end + margin * (end - start));
  const walkTo = (slice?: Slice) => {
    if (!slice) return;
    setSelected(slice);
    if (slice.end < from || slice.start > to) panBy((slice.start - (from + to) / 2) / (to - from));
  };
  const nextMatch = (stride: number) => {
    if (!matches?.length) return;
    const index = selected ? matches.indexOf(selected) : -1;
    const slice = matches.at(index < 0 ? 0 : (index + stride) % matches.length)!;
    const next = new Set(switched);
    next.delete(timeline.groups.find((group) => group.lanes.includes(slice.lane))!);
    setSwitched(slice.depth < foldedRows(levels) ? next : next.add(slice.lane));
    setSelected(slice);
    frame(slice, 2);
  };

  const keys = (event: KeyboardEvent) => {
    const actions: Record<string, () => void> = {
      w: () => zoomBy(1.5),
      "+": () => zoomBy(1.5),
      "=": () => zoomBy(1.5),
      s: () => zoomBy(1 / 1.5),
      "-": () => zoomBy(1 / 1.5),
      a: () => panBy(-0.2),
      d: () => panBy(0.2),
      "0": () => show(0, length),
      enter: () => selected && frame(selected),
      escape: () => setSelected(undefined),
    };
    const walk = () => walkTo(neighbour(bands, selected, event.key, from));
    const action = event.key.startsWith("Arrow") ? walk : actions[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  };
  const yOf = (event: MouseEvent) => (event.offsetY < AXIS ? -1 : event.offsetY - AXIS + scrolled);
  const under = (event: MouseEvent) =>
    sliceAt(bands, yOf(event), x.invert(event.offsetX), (2 * (to - from)) / width);
  const hover = (event: MouseEvent) => {
    const [slice, counter] = [under(event), bandAt(bands, yOf(event))?.counter];
    const tip = slice ? describeSlice(slice) : counter && describeCounter(counter, x.invert(event.offsetX));
    setHovered(tip && { tip, x: event.clientX, y: event.clientY });
  };

  return (
    <section class="card timeline" aria-label="Timeline">
      <div class="toolbar">
        <input
          type="search"
          placeholder="Find, then Enter"
          aria-label="Find in the timeline"
          onInput={(event) => setQuery(event.currentTarget.value.trim().toLowerCase())}
          onKeyDown={(event) => event.key === "Enter" && nextMatch(event.shiftKey ? -1 : 1)}
        />
        <div class="segments">
          <button aria-label="Zoom in" onClick={() => zoomBy(2)}>
            +
          </button>
          <button aria-label="Zoom out" onClick={() => zoomBy(0.5)}>
            −
          </button>
          <button onClick={() => show(0, length)}>Fit all</button>
          {stops.map((stop) => (
            <button onClick={() => show(stop.start, stop.end)}>{stop.label}</button>
          ))}
        </div>
        {matches && <span class="hint found">{format(matches.length, "number")} found</span>}
        <span class="hint shown">
          {format((to - from) / 1000, "us")} of {format(length / 1000, "us")}
        </span>
      </div>
      <div class="lanes" ref={scroller} onScroll={(event) => setScrolled(event.currentTarget.scrollTop)}>
        <div class="gutter" style={{ width: `${GUTTER}px`, paddingTop: `${AXIS}px` }}>
          {bands.map(({ label, height, key, isOpen, isHeading, lane }) => (
            <div
              class={isHeading ? "heading" : undefined}
              style={{ height: `${height}px` }}
              title={`${label} ${lane?.thread ?? ""}`}
            >
              {key ? (
                <button class="opener" aria-expanded={isOpen} onClick={() => toggle(key)}>
                  {label} <small>{lane?.thread}</small>
                </button>
              ) : (
                <span class="leaf">
                  {label} <small>{lane?.thread}</small>
                </span>
              )}
            </div>
          ))}
        </div>
        <canvas
          ref={canvas}
          role="application"
          aria-label="Timeline. W and S zoom, A and D pan, the arrow keys select, and Enter zooms to the selection."
          tabIndex={0}
          onKeyDown={keys}
          onMouseMove={hover}
          onMouseLeave={() => setHovered(undefined)}
          onPointerDown={() => (setHovered(undefined), canvas.current!.focus({ preventScroll: true }))}
          onClick={(event) => setSelected(under(event))}
          onDblClick={() => selected && frame(selected)}
        />
      </div>
      <div class="selection" role="status">
        {selected ? <Selection tip={describeSlice(selected)} /> : <Help />}
      </div>
      {hovered && <Tooltip tip={hovered.tip} at={hovered} />}
    </section>
  );
}

function Selection({ tip }: { tip: Tip }) {
  return (
    <>
      <b>{tip.title}</b>
      {tip.lines.map(([label, value]) => (
        <span>
          <span class="hint">{label}</span> {value}
        </span>
      ))}
    </>
  );
}

function Help() {
  return (
    <span class="hint">
      Drag or <kbd>A</kbd> <kbd>D</kbd> to pan · pinch, <kbd>Ctrl</kbd> + wheel or <kbd>W</kbd> <kbd>S</kbd>{" "}
      to zoom · click or arrow keys to select · double-click or <kbd>Enter</kbd> to zoom to it
    </span>
  );
}
