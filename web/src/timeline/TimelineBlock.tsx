import { useContext, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { listOf, useSetting } from "../address";
import { Search } from "../blocks/Search";
import { type Point, type Tip, Tooltip } from "../blocks/Tooltip";
import { clamp, prepare, useSize } from "../canvas";
import { format } from "../format";
import type { Timeline } from "../model";
import { matcher } from "../names";
import { isShortcut } from "../navigation";
import { ThemeContext } from "../theme";
import { describeCounter, describeSlice } from "./describe";
import { AXIS, draw } from "./draw";
import { Gutter } from "./Gutter";
import { relativesOf } from "./launches";
import { bandAt, bandsOf, neighbour, revealing, ROW, type Slice, sliceAt, topOf, unpack } from "./layout";
import { Help, Selection } from "./Selection";
import { useZoom } from "./zoom";

export function TimelineBlock({ timeline }: { timeline: Timeline }) {
  const { length, stops, models } = timeline;
  const scroller = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const theme = useContext(ThemeContext);
  const size = useSize(scroller);
  const gutter = Math.round(clamp(size.width * 0.28, 96, 208));
  const width = size.width - gutter;
  const [x, show] = useZoom(canvas, width, length, stops[0] ? [stops[0].start, stops[0].end] : [0, length]);
  const [folds, setFolds] = useSetting("folds", true);
  const [lanesTop, setLanesTop] = useSetting("lanes", true);
  const [chosen, choose] = useSetting("select", true);
  const [query, setQuery] = useSetting("search");
  const [call, setCall] = useSetting("call");
  const [last, setLast] = useSetting("last");
  const [hidesPath, setHidesPath] = useSetting("nopath");
  const path = hidesPath ? [] : timeline.path;
  const [hovered, setHovered] = useState<Point & { tip: Tip }>();
  const contents = useMemo(() => unpack(timeline), [timeline]);
  const { slices, peers } = contents;
  const bands = useMemo(() => bandsOf(timeline, contents, listOf(folds)), [folds]);
  const selected = useMemo(() => slices.find((slice) => slice.id === chosen), [chosen]);
  const relatives = useMemo(() => (selected ? relativesOf(selected, slices) : []), [selected]);
  const [matching, matches] = useMemo(() => {
    const isMatch = matcher(query);
    if (!isMatch) return [];
    // Elsewhere a layer may go by its model's name and its own.
    const isQualified = (name: string) => models.some((model) => query.trim() === `${model}.${name}`);
    const names = new Set(timeline.names.filter((name) => isMatch(name) || isQualified(name)));
    return [names, slices.filter((slice) => names.has(slice.label.name))] as const;
  }, [query]);
  const [from, to] = x.domain();
  const scrolled = Number(lanesTop) || 0;
  const linked = relatives.find((relative) => relative.slice)?.slice;

  const toggle = (key: string) => {
    const others = listOf(folds).filter((own) => own !== key);
    setFolds((listOf(folds).includes(key) ? others : [...others, key]).join("_"));
  };
  const zoomBy = (factor: number) => {
    const centre =
      selected && selected.start >= from && selected.start <= to ? selected.start : (from + to) / 2;
    show(centre - (centre - from) / factor, centre + (to - centre) / factor);
  };
  const panBy = (share: number) => show(from + share * (to - from), to + share * (to - from));
  const frame = ({ start, end }: Slice, margin = 0.1) =>
    show(start - margin * (end - start), end + margin * (end - start));
  const select = (slice: Slice) => {
    const unfolded = revealing(contents, listOf(folds), slice);
    const top = topOf(bandsOf(timeline, contents, unfolded), slice);
    setFolds(unfolded.join("_"));
    setLanesTop(`${Math.max(0, clamp(scrolled, top + 2 * ROW + AXIS - size.height, top - ROW)) || ""}`);
    choose(slice.id);
  };
  const goTo = (slice: Slice) => {
    select(slice);
    frame(slice, 2);
  };
  const walk = (key: string) => {
    const slice = neighbour(bands, selected, key, from);
    canvas.current!.focus({ preventScroll: true });
    if (!slice) return;
    select(slice);
    if (slice.end < from || slice.start > to) panBy((slice.start - (from + to) / 2) / (to - from));
  };
  const searchKeys = (event: KeyboardEvent) => {
    if (event.key === "Escape") {
      event.preventDefault();
      canvas.current!.focus();
    }
    if (event.key !== "Enter" || !matches?.length) return;
    const index = selected ? matches.indexOf(selected) : -1;
    // A name that was pasted whole goes before those that only contain it.
    const first = matches.find((slice) => slice.label.name === query.trim()) ?? matches[0];
    goTo(index < 0 ? first : matches.at((index + (event.shiftKey ? -1 : 1)) % matches.length)!);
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
      escape: () => choose(""),
    };
    const action = event.key.startsWith("Arrow") ? () => walk(event.key) : actions[event.key.toLowerCase()];
    const pressesButton = event.key === "Enter" && (event.target as Element).matches("button");
    if (!action || pressesButton || !isShortcut(event)) return;
    event.preventDefault();
    action();
  };

  useLayoutEffect(() => {
    addEventListener("keydown", keys);
    return () => removeEventListener("keydown", keys);
  });

  useLayoutEffect(() => {
    // Whoever is walking through the tabs or the parts with the keyboard keeps their place.
    if (!document.activeElement?.matches("button:focus-visible, select") && document.hasFocus())
      canvas.current!.focus({ preventScroll: true });
  }, []);

  useLayoutEffect(() => {
    if (width <= 0) return;
    const wanted = call && slices.find((slice) => slice.lane.calls[+call] === slice.index);
    if (wanted) (setCall(""), setQuery(""), goTo(wanted));
    else if (call) choose("");
    // The process at fault is the first.
    const stuck = last && slices.filter(({ id, label }) => id.startsWith("0.") && label.name === last).at(-1);
    if (stuck) (setLast(""), select(stuck));
  }, [width > 0]);

  useLayoutEffect(() => {
    if (width <= 0) return;
    if (Math.abs(scroller.current!.scrollTop - scrolled) >= 1) scroller.current!.scrollTop = scrolled;
    const context = prepare(canvas.current!, width, size.height);
    const top = scroller.current!.scrollTop;
    const { height } = size;
    draw(context, { bands, x, scrolled: top, height, theme, selected, linked, matching, peers, path });
  }, [from, to, size, bands, scrolled, theme, selected, matching, hidesPath]);

  const yOf = (event: MouseEvent) =>
    event.offsetY < AXIS ? -1 : event.offsetY - AXIS + scroller.current!.scrollTop;
  const under = (event: MouseEvent) =>
    sliceAt(bands, yOf(event), x.invert(event.offsetX), (2 * (to - from)) / width);
  const hover = (event: PointerEvent) => {
    if (event.pointerType === "touch") return;
    const [slice, counter] = [under(event), bandAt(bands, yOf(event))?.counter];
    const tip = slice ? describeSlice(slice) : counter && describeCounter(counter, x.invert(event.offsetX));
    setHovered(tip && { tip, x: event.clientX, y: event.clientY });
  };

  return (
    <section class="card timeline" aria-label="Timeline">
      <div class="toolbar">
        <Search label="Find, then Enter" query={query} onChange={setQuery} onKeyDown={searchKeys} />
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
        {timeline.path.length > 0 && (
          <div class="segments">
            <button aria-pressed={!hidesPath} onClick={() => setHidesPath(hidesPath ? "" : "1")}>
              Critical path
            </button>
          </div>
        )}
        {matches && <span class="hint found">{format(matches.length, "number")} found</span>}
        <span class="hint shown">
          {format((to - from) / 1000, "us")} of {format(length / 1000, "us")}
        </span>
      </div>
      <div
        class="lanes"
        ref={scroller}
        onScroll={(event) => setLanesTop(`${Math.round(event.currentTarget.scrollTop) || ""}`)}
      >
        <Gutter bands={bands} width={gutter} headingWidth={size.width - 8} toggle={toggle} />
        <canvas
          ref={canvas}
          role="application"
          aria-label="Timeline. W and S zoom, A and D pan, the arrow keys select, and Enter zooms to the selection."
          tabIndex={0}
          onPointerMove={hover}
          onPointerLeave={() => setHovered(undefined)}
          onPointerDown={() => (setHovered(undefined), canvas.current!.focus({ preventScroll: true }))}
          onClick={(event) => (setCall(""), choose(under(event)?.id ?? ""))}
          onDblClick={() => selected && frame(selected)}
        />
      </div>
      <div class="selection" role="status">
        {selected ? (
          <Selection key={chosen} slice={selected} relatives={relatives} peers={peers} goTo={goTo} />
        ) : call ? (
          "That call is in a process or a lane that this page had no room for."
        ) : (
          <Help />
        )}
      </div>
      {hovered && <Tooltip tip={hovered.tip} at={hovered} />}
    </section>
  );
}
