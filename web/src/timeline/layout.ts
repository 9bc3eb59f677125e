// The timeline's slices, and where each lane lies from top to bottom.
import type { Counter, Label, Lane, Timeline } from "../model";

export const ROW = 18;
const [HEADING, COUNTER, LANE_GAP] = [26, 44, 5];
const MANY_LANES = 16;

export interface Slice {
  start: number;
  end: number;
  depth: number;
  label: Label;
  lane: Lane;
  /** The kernel that it launched, or the call that launched it. */
  partner?: Slice;
}

/** For each lane, its slices by depth, in order of time. */
export type Levels = Map<Lane, Slice[][]>;

export interface Band {
  label: string;
  top: number;
  height: number;
  /** What its button folds and unfolds. */
  key?: object;
  isOpen?: boolean;
  isHeading?: boolean;
  lane?: Lane;
  levels?: Slice[][];
  counter?: Counter;
}

export function unpack(timeline: Timeline): Levels {
  const linked = new Map<number, Slice>();
  const levels: Levels = new Map();
  for (const lane of timeline.groups.flatMap((group) => group.lanes)) {
    const rows: Slice[][] = [];
    let start = 0;
    lane.gaps.forEach((gap, i) => {
      start += gap;
      const [depth, link] = [lane.depths[i], lane.links[i]];
      const slice: Slice = {
        start,
        end: start + lane.durs[i],
        depth,
        label: timeline.labels[lane.labels[i]],
        lane,
      };
      while (rows.length <= depth) rows.push([]);
      rows[depth].push(slice);
      if (link === undefined) return;
      slice.partner = linked.get(link);
      if (slice.partner) slice.partner.partner = slice;
      linked.set(link, slice);
    });
    levels.set(lane, rows);
  }
  return levels;
}

/** A deeper lane starts out folded to this many rows. */
export const foldedRows = (levels: Levels) => (levels.size > MANY_LANES ? 3 : 6);

/** `switched` has the groups that were folded and the lanes that were unfolded. */
export function bandsOf(timeline: Timeline, levels: Levels, switched: Set<object>): Band[] {
  const bands: Band[] = [];
  let top = 0;
  const add = (band: Omit<Band, "top">) => {
    bands.push({ ...band, top });
    top += band.height;
  };
  for (const group of timeline.groups) {
    add({ label: group.label, height: HEADING, key: group, isOpen: !switched.has(group), isHeading: true });
    if (switched.has(group)) continue;
    for (const lane of group.lanes) {
      const all = levels.get(lane)!;
      const shown = switched.has(lane) ? all : all.slice(0, foldedRows(levels));
      const folding = all.length > foldedRows(levels) && { key: lane, isOpen: switched.has(lane) };
      add({ label: lane.label, height: shown.length * ROW + LANE_GAP, lane, levels: shown, ...folding });
    }
    for (const counter of group.counters) add({ label: counter.label, height: COUNTER, counter });
  }
  return bands;
}

/** The index of the first slice of a row that has not ended before `moment`. */
export function firstFrom(row: Slice[], moment: number): number {
  let [low, high] = [0, row.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (row[middle].end < moment) low = middle + 1;
    else high = middle;
  }
  return low;
}

export function bandAt(bands: Band[], y: number): Band | undefined {
  return bands.find((band) => band.top <= y && y < band.top + band.height);
}

/** `slack` lets the pointer find slices that are thinner than it can aim. */
export function sliceAt(bands: Band[], y: number, moment: number, slack: number): Slice | undefined {
  const band = bandAt(bands, y);
  const row = band?.levels?.[Math.floor((y - band.top - 2) / ROW)] ?? [];
  const within = (reach: number) => {
    const slice = row[firstFrom(row, moment - reach)];
    return slice && slice.start <= moment + reach ? slice : undefined;
  };
  return within(0) ?? within(slack);
}

export function topOf(bands: Band[], slice: Slice): number | undefined {
  const band = bands.find((band) => band.lane === slice.lane);
  return band && slice.depth < band.levels!.length ? band.top + 2 + slice.depth * ROW : undefined;
}

/** The slice that an arrow key leads to: along the row, or the nearest in the row above or below. */
export function neighbour(
  bands: Band[],
  from: Slice | undefined,
  key: string,
  moment: number,
): Slice | undefined {
  const rows = bands.flatMap((band) => band.levels ?? []).filter((row) => row.length);
  const nearest = (row: Slice[] | undefined, to: number) =>
    row && (row[firstFrom(row, to + 1)] ?? row.at(-1));
  const index = rows.findIndex((row) => row[0].lane === from?.lane && row[0].depth === from.depth);
  if (!from || index < 0) return nearest(rows[0], moment);
  if (key === "ArrowUp" || key === "ArrowDown")
    return nearest(rows[index + (key === "ArrowUp" ? -1 : 1)], from.start);
  return rows[index][rows[index].indexOf(from) + (key === "ArrowLeft" ? -1 : 1)];
}
