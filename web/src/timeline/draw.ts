import type { ScaleLinear } from "d3-scale";
import { clamp, hash } from "../canvas";
import { format, formatMoment } from "../format";
import type { Counter, Timeline } from "../model";
import { type Peers, shortenTo } from "../names";
import { color, font, type Theme } from "../theme";
import { type Band, firstFrom, type Label, ROW, type Slice, topOf } from "./layout";

export const AXIS = 24;
const HUES = [212, 228, 252, 276, 322, 350, 22, 42, 88, 146, 170, 192];
const PHASES = ["data", "forward", "backward", "optimizer"];
const LETTER = 6.1; // about the width of one, which spares measuring every name
const FEW_LETTERS = 12;

export interface Scene {
  bands: Band[];
  x: ScaleLinear<number, number>;
  scrolled: number;
  height: number;
  theme: Theme;
  selected?: Slice;
  /** What launched the selected slice, or what it launched. */
  linked?: Slice;
  /** While searching, the names that match. */
  matching?: Set<string>;
  peers: Peers;
  path: Timeline["path"];
}

export function draw(context: CanvasRenderingContext2D, scene: Scene): void {
  const { bands, x, scrolled, height } = scene;
  const width = x.range()[1];
  const ticks = x.ticks(Math.max(2.5, width / 130)).filter(Number.isInteger);
  const paint = painter(scene.theme);
  context.font = font(11);
  context.fillStyle = color("line");
  for (const tick of ticks) context.fillRect(Math.round(x(tick)), 0, 1, height);

  context.save();
  context.translate(0, AXIS - scrolled);
  for (const band of bands) {
    if (band.top + band.height < scrolled || band.top > scrolled + height) continue;
    context.fillStyle = color(band.isHeading ? "sunken" : "line");
    if (band.isHeading) context.fillRect(0, band.top, width, band.height);
    else context.fillRect(0, band.top + band.height - 1, width, 1);
    band.levels?.forEach((row, depth) => drawRow(context, scene, row, band.top + 2 + depth * ROW, paint));
    if (band.counter) drawCounter(context, scene, band, band.counter);
  }
  drawPath(context, scene);
  if (scene.selected) drawSelection(context, scene, scene.selected);
  context.restore();

  context.fillStyle = color("surface");
  context.fillRect(0, 0, width, AXIS);
  context.fillStyle = color("muted");
  for (const tick of ticks.filter((tick) => x(tick) < width - 56)) {
    context.fillRect(Math.round(x(tick)), AXIS - 16, 1, 16);
    context.fillText(
      formatMoment(tick, ticks[1] - ticks[0] || (x.invert(width) - x.invert(0)) / 10),
      x(tick) + 5,
      AXIS / 2 + 1,
    );
  }
}

type Painter = (label: Label) => [fill: string, ink: string, hairline: string];

/** Phases have their colours from the overview. Any other name keeps one that it gets by chance. */
function painter(theme: Theme): Painter {
  const [ink, step] = [color("text"), color("library-1")];
  const phases = new Map(PHASES.map((phase) => [phase, color(phase)]));
  return ({ name, category }) => {
    if (category === "phase") {
      const fill = phases.get(name.split(" ")[0]);
      return fill ? [fill, "#0b1020", fill] : [step, ink, step];
    }
    const hue = HUES[hash(name) % HUES.length];
    return [theme === "dark" ? `hsl(${hue} 38% 41%)` : `hsl(${hue} 58% 79%)`, ink, `hsl(${hue} 45% 60%)`];
  };
}

function drawRow(context: CanvasRenderingContext2D, scene: Scene, row: Slice[], top: number, paint: Painter) {
  const { x, matching, peers } = scene;
  const [[from, to], width] = [x.domain(), x.range()[1]];
  let painted = -1;
  for (let i = firstFrom(row, from); i < row.length && row[i].start <= to; i++) {
    const { start, end, label } = row[i];
    const [left, right] = [Math.max(0, x(start)), Math.min(width, x(end))];
    const isMatch = matching?.has(label.name);
    if (right < painted && !isMatch) continue;
    const size = Math.max(1, right - left - (right - left > 4 ? 0.75 : 0));
    const [fill, ink, hairline] = paint(label);
    painted = left + size;
    context.globalAlpha = isMatch === false ? 0.18 : 1;
    context.fillStyle = size >= 3 ? fill : isMatch ? ink : hairline;
    context.fillRect(left, top, size, ROW - 1);
    const room = Math.floor((size - 6) / LETTER);
    if (room < 4) continue;
    context.fillStyle = ink;
    context.fillText(captionOf(label, room, peers), left + 4, top + ROW / 2, size - 6);
  }
  context.globalAlpha = 1;
}

const captions = new WeakMap<Label, string[]>();

function captionOf(label: Label, letters: number, peers: Peers): string {
  const known = captions.get(label) ?? captions.set(label, []).get(label)!;
  // A few letters from the middle of a name say less than its start.
  return (known[letters] ??= shortenTo(label.name, letters, letters < FEW_LETTERS ? undefined : peers));
}

function drawCounter(context: CanvasRenderingContext2D, { x }: Scene, band: Band, counter: Counter): void {
  const [low, high] = [Math.min(0, ...counter.values), Math.max(0, ...counter.values)];
  const [bottom, width] = [band.top + band.height - 1, x.range()[1]];
  const across = (i: number) => (i < counter.times.length ? clamp(x(counter.times[i]), -1, width) : width);
  context.beginPath();
  context.moveTo(across(0), bottom);
  counter.values.forEach((value, i) => {
    const y = bottom - ((value - low) / (high - low || 1)) * (band.height - 6);
    context.lineTo(across(i), y);
    context.lineTo(across(i + 1), y);
  });
  context.lineTo(width, bottom);
  context.fillStyle = `${color("memory")}70`;
  context.fill();
  context.fillStyle = color("text");
  context.fillText(`up to ${format(high, counter.unit)}`, 4, bottom - 9);
}

/** Along the top of each thread that it stays on, with a thin line where it passes to another. */
function drawPath(context: CanvasRenderingContext2D, { bands, x, path }: Scene): void {
  const tops = new Map<number, number>();
  for (const { lane, top } of bands) if (lane && !tops.has(lane.track)) tops.set(lane.track, top);
  const across = (moment: number) => clamp(x(moment), -2, x.range()[1] + 2);
  const handovers = new Path2D();
  context.fillStyle = context.strokeStyle = color("worse");
  for (const [track, start, dur] of path) {
    const [top, left, right] = [tops.get(track), across(start), across(start + dur)];
    // Joining stretches that are thinner than a few pixels would only paint the lanes over.
    if (top === undefined || right - left < 0.5) continue;
    context.fillRect(left, top - 1, right - left, 3);
    if (right - left < 4) continue;
    handovers.lineTo(left, top);
    handovers.moveTo(right, top);
  }
  context.lineWidth = 1;
  context.globalAlpha = 0.45;
  context.stroke(handovers);
  context.globalAlpha = 1;
}

function drawSelection(
  context: CanvasRenderingContext2D,
  { bands, x, linked }: Scene,
  selected: Slice,
): void {
  const width = x.range()[1];
  const link = new Path2D();
  context.strokeStyle = color("text");
  context.lineWidth = 2;
  for (const slice of linked ? [selected, linked] : [selected]) {
    const top = topOf(bands, slice);
    const [left, right] = [Math.max(-4, x(slice.start)), Math.min(width + 4, x(slice.end))];
    if (right >= left) context.strokeRect(left, top, Math.max(1, right - left), ROW - 1);
    link.lineTo(x(slice === linked && selected.launch ? selected.launch.moment : slice.start), top + ROW / 2);
  }
  context.lineWidth = 1;
  context.stroke(link);
}
