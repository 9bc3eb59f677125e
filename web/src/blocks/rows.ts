// Which of a table's rows show, and in what order. A flat table is a tree of one level.
import type { Cell, Table } from "../model";

export interface Tree {
  roots: number[];
  children: number[][];
  parents: number[];
}

export interface Sort {
  column: number;
  descending: boolean;
}

const SCREENFUL = 22;

export const valueOf = (cell: Cell) => (Array.isArray(cell) ? cell[0] : cell);

export function treeOf({ rows, depths }: Table): Tree {
  const tree: Tree = { roots: [], children: rows.map(() => []), parents: [] };
  const path: number[] = [];
  rows.forEach((_, row) => {
    path.length = Math.min(path.length, depths?.[row] ?? 0);
    const parent = path.at(-1) ?? -1;
    tree.parents.push(parent);
    (parent < 0 ? tree.roots : tree.children[parent]).push(row);
    path.push(row);
  });
  return tree;
}

/** Rows come heaviest first, so this opens the way to the heaviest leaves, as far as a screen holds. */
export function openAtFirst(tree: Tree): Set<number> {
  const open = new Set<number>();
  let shown = tree.roots.length;
  tree.children.forEach((children, row) => {
    const parent = tree.parents[row];
    const fits = row === 0 || shown + children.length <= SCREENFUL;
    if (children.length && fits && (parent < 0 || open.has(parent))) {
      open.add(row);
      shown += children.length;
    }
  });
  return open;
}

/** The rows that have every word, with those that hold them. */
export function matching(table: Table, tree: Tree, query: string): Set<number> | undefined {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return undefined;
  const found = new Set<number>();
  table.rows.forEach((cells, index) => {
    const text = cells
      .filter((cell) => typeof cell === "string")
      .join(" ")
      .toLowerCase();
    if (!words.every((word) => text.includes(word))) return;
    for (let row = index; row >= 0 && !found.has(row); row = tree.parents[row]) found.add(row);
  });
  return found;
}

export function visibleRows(table: Table, tree: Tree, open: Set<number>, sort?: Sort, only?: Set<number>) {
  const compare = (first: number, second: number) => {
    if (!sort) return 0;
    const [a, b] = [first, second].map((row) => valueOf(table.rows[row][sort.column]));
    if (a === null || b === null) return +(a === null) - +(b === null);
    const order = typeof a === "number" ? a - +b : a.localeCompare(String(b), "en", { numeric: true });
    return sort.descending ? -order : order;
  };
  const walk = (rows: number[]): number[] =>
    rows
      .filter((row) => !only || only.has(row))
      .sort(compare)
      .flatMap((row) => (only || open.has(row) ? [row, ...walk(tree.children[row])] : row));
  return walk(tree.roots);
}
