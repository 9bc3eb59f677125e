// What Python hands to the page: see output/html/blocks.py. Every figure is final; the page only draws.

export type Unit =
  | "text"
  | "prose"
  | "code"
  | "place"
  | "id"
  | "number"
  | "us"
  | "bytes"
  | "share"
  | "flops"
  | "flops_per_s"
  | "ratio";

/** `color` names a CSS variable of theme.css, without its dashes. */
export interface Part {
  label: string;
  color: string;
}

/** In a column with `parts`, a cell is the whole followed by each part. */
export type Cell = string | number | number[] | null;

export interface Column {
  title: string;
  unit: Unit;
  hint?: string;
  bar?: string;
  parts?: Part[];
  /** A change, for which this sign is the bad one. */
  worse?: 1 | -1;
}

export interface Table {
  type: "table";
  columns: Column[];
  rows: Cell[][];
  /** Makes it a tree: each row is followed by those that it holds. */
  depths?: number[];
  details?: Record<number, Table>;
  /** The rows whose change is only noise. */
  muted?: number[];
  search?: string;
  /** By row: the number of its longest call on the timeline, or 0. */
  calls?: number[];
  notes: string[];
}

export interface Figure {
  label: string;
  value: number | null;
  unit: Unit;
  note?: string;
  worse?: 1 | -1;
  /** The change may be noise, and gets no colour. */
  muted?: boolean;
}

export interface Finding {
  kind: string;
  title: string;
  /** Null for how a run ended. */
  share: number | null;
  share_of: string;
  place: string;
  evidence: string;
  advice: string;
  /** The view that shows it. `card` has the search box, and `last` is a function to select on the timeline. */
  more?: { view: string; card?: string; search?: string; last?: string };
}

export interface Verdict {
  type: "verdict";
  tone: "good" | "bad" | "unknown";
  headline: string;
  notes: string[];
  findings: Finding[];
}

export interface Steps {
  type: "steps";
  numbers: number[];
  totals: number[];
  parts: (Part & { values: number[]; mean: number; share: number })[];
  /** How many of the leading bars are warm-up. */
  warm_up: number;
  median: number;
}

export interface Lines {
  type: "lines";
  label: string;
  x: number[];
  x_unit: Unit;
  x_label: string;
  unit: Unit;
  series: (Part & { values: (number | null)[] })[];
  /** Draws a level that holds until the next one, and marks this as its highest. */
  peak?: { at: number; value: number };
}

export interface Flame {
  type: "flame";
  functions: [name: string, place: string, isUsers: boolean][];
  /** The root is first, and has no parent and no function: both are -1. */
  nodes: [parent: number, func: number, total: number, self: number][];
}

export interface Heatmap {
  type: "heatmap";
  label: string;
  rows: string[];
  steps: number[];
  values: (number | null)[][];
  /** The values that get the lightest and the darkest colour. */
  range: [number, number];
}

export interface Roofline {
  type: "roofline";
  /** The one that most of the work ran under is first. */
  roofs: { label: string; flops_per_s: number; bytes_per_s: number }[];
  /** The slowest first. `intensity` is FLOPs for each byte. */
  points: {
    name: string;
    intensity: number;
    rate: number;
    time: number;
    bound: string | null;
    efficiency: number | null;
  }[];
}

/** Times are nanoseconds. Slices are in order of start, and each start counts from the one before. */
export interface Lane {
  label: string;
  /** Set on the first lane of each thread. */
  thread: string;
  /** The same for all lanes of a thread. */
  track: number;
  gaps: number[];
  durs: number[];
  depths: number[];
  labels: number[];
  /** By slice: the thread that launched it, how much earlier, and in which operator. */
  launches: Record<number, [track: number, earlier: number, name: number]>;
  /** By the number that a table's row gives: the slice of that call. */
  calls: Record<number, number>;
}

export interface Counter {
  label: string;
  unit: Unit;
  times: number[];
  values: number[];
}

export interface Timeline {
  type: "timeline";
  length: number;
  names: string[];
  models: string[];
  labels: [name: number, category: string, facts: [string, string][]][];
  groups: { label: string; lanes: Lane[]; counters: Counter[] }[];
  /** The critical path, in order of time. */
  path: [track: number, start: number, dur: number][];
  /** Stretches worth a button of their own. The first is shown at the start. */
  stops: { label: string; start: number; end: number }[];
}

export interface Card {
  type: "card";
  title: string;
  about?: string;
  /** The view that has more of this. */
  more?: string;
  blocks: Block[];
}

export interface Choice {
  type: "choice";
  label: string;
  options: { label: string; blocks: Block[] }[];
}

export type Block =
  | Card
  | Choice
  | Flame
  | Heatmap
  | Lines
  | Roofline
  | Steps
  | Table
  | Timeline
  | Verdict
  | { type: "beside"; blocks: Block[] }
  | { type: "empty"; title: string; notes: string[] }
  | { type: "facts"; facts: [string, string][] }
  | { type: "figures"; figures: Figure[] }
  | { type: "notes"; notes: string[]; warning?: boolean };

export interface View {
  title: string;
  blocks: Block[];
}

export interface Page {
  /** Names, in turns with the words between them. */
  title: string[];
  subtitle: string;
  version: string;
  views: View[];
}
