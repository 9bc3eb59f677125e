// Which of a table's rows show, and in what order. A flat table is a tree of one level.
import { hash } from "../canvas";
import type { Cell, Table } from "../model";
import { matcher } from "../names";

export interface Tree {
  roots: number[];
  children: number[][];
  parents: number[];
  /** Made from the names down to each row, so that it is the same in every scope and order. */
  ids: string[];
}

export interface Sort {
  column: number;
  descending: boolean;
}

/** The rows that match a search, and those that hold them. */
export interface Found {
  matches: Set<number>;
  holders: Set<number>;
}

const SCREENFUL = 22;

export const valueOf = (cell: Cell) => (Array.isArray(cell) ? cell[0] : cell);

const textsOf = (cells: Cell[]) => cells.filter((cell) => typeof cell === "string");

export function treeOf({ rows, depths }: Table): Tree {
  const tree: Tree = { roots: [], children: rows.map(() => []), parents: [], ids: [] };
  const path: number[] = [];
  const taken = new Set<string>();
  rows.forEach((cells, row) => {
    path.length = Math.min(path.length, depths?.[row] ?? 0);
    const parent = path.at(-1) ?? -1;
    let id = hash(`${cells[0]} ${tree.ids[parent]}`).toString(36);
    while (taken.has(id)) id = hash(id).toString(36);
    taken.add(id);
    tree.ids.push(id);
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

/** How much of the start of a row's name is that of the row that holds it. */
export function impliedOf({ rows }: Table, tree: Tree, row: number): number {
  const [name, above] = [`${rows[row][0]}`, `${rows[tree.parents[row]]?.[0]}`];
  return name.startsWith(above) && /^[./]./.test(name.slice(above.length)) ? above.length + 1 : 0;
}

export function search({ rows, details }: Table, tree: Tree, query: string): Found | undefined {
  const isMatch = matcher(query);
  if (!isMatch) return undefined;
  const found: Found = { matches: new Set(), holders: new Set() };
  rows.forEach((cells, index) => {
    const above = [];
    for (let row = tree.parents[index]; row >= 0; row = tree.parents[row]) above.push(row);
    // Elsewhere a layer may go by its model's name and its own.
    const isQualified = above.length && query.trim() === `${rows[above.at(-1)!][0]}.${cells[0]}`;
    const texts = [cells, ...(details?.[index]?.rows ?? [])].flatMap(textsOf);
    if (!isQualified && !isMatch(texts.join("\n"))) return;
    found.matches.add(index);
    for (const row of above) found.holders.add(row);
  });
  return found;
}

/** In a search, a row that holds matches opens to those alone, and any other row to all of its parts. */
export function visibleRows(
  table: Table,
  tree: Tree,
  isOpen: (row: number) => boolean,
  sort?: Sort,
  found?: Found,
): number[] {
  const compare = (first: number, second: number) => {
    if (!sort) return 0;
    const [a, b] = [first, second].map((row) => valueOf(table.rows[row][sort.column]));
    if (a === null || b === null) return +(a === null) - +(b === null);
    const order = typeof a === "number" ? a - +b : a.localeCompare(String(b), "en", { numeric: true });
    return sort.descending ? -order : order;
  };
  const walk = (rows: number[], isNarrowed: boolean): number[] =>
    rows
      .filter((row) => !isNarrowed || found!.matches.has(row) || found!.holders.has(row))
      .sort(compare)
      .flatMap((row) => (isOpen(row) ? [row, ...walk(tree.children[row], !!found?.holders.has(row))] : row));
  return walk(tree.roots, !!found);
}
