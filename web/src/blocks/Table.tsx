import { Fragment } from "preact";
import { useMemo, useState } from "preact/hooks";
import { format, formatChange } from "../format";
import type { Cell, Column, Table } from "../model";
import { Legend, Notes } from "./Prose";
import { matching, openAtFirst, type Sort, treeOf, valueOf, visibleRows } from "./rows";

const PAGE = 100;
const SHORT_TEXT = 24;

const isText = (column: Column) => ["text", "code", "place"].includes(column.unit);
const classOf = (column: Column) =>
  isText(column) ? "text" : column.parts ? "barred wide" : column.bar ? "barred" : "";

export function TableBlock({ table }: { table: Table }) {
  const { columns, rows, depths, details } = table;
  const tree = useMemo(() => treeOf(table), [table]);
  const largest = useMemo(() => columns.map((_, i) => largestIn(rows, i)), [table]);
  const cuts = useMemo(() => columns.map((_, i) => (hasLongText(rows, i) ? "long" : "")), [table]);
  const [open, setOpen] = useState(() => openAtFirst(tree));
  const [sort, setSort] = useState<Sort>();
  const [query, setQuery] = useState("");
  const [limit, setLimit] = useState(PAGE);
  const found = useMemo(() => matching(table, tree, query), [query]);
  const visible = visibleRows(table, tree, open, sort, found);
  const parts = columns.find((column) => column.parts)?.parts;

  const toggle = (row: number) => {
    const next = new Set(open);
    if (!next.delete(row)) next.add(row);
    setOpen(next);
  };
  const sortBy = (column: number) =>
    setSort({ column, descending: sort?.column === column ? !sort.descending : !isText(columns[column]) });

  const leadingCell = (row: number) => {
    const name = format(valueOf(rows[row][0]), columns[0].unit);
    const held = tree.children[row].length > 0;
    return (
      <td
        class={`${columns[0].unit} ${cuts[0]} lead`}
        title={name}
        style={{ "--depth": `${depths?.[row] ?? 0}` }}
      >
        {held || details?.[row] ? (
          <button
            class="opener"
            aria-expanded={open.has(row) || (held && !!found)}
            onClick={() => toggle(row)}
          >
            {name}
          </button>
        ) : (
          <span class="leaf">{name}</span>
        )}
      </td>
    );
  };

  return (
    <div class="table">
      {(table.search || parts) && (
        <div class="toolbar">
          {table.search && (
            <input
              type="search"
              placeholder={`Search ${table.search}`}
              aria-label={`Search ${table.search}`}
              onInput={(event) => setQuery(event.currentTarget.value)}
            />
          )}
          {depths && (
            <div class="segments">
              <button onClick={() => setOpen(new Set(rows.keys()))}>Expand all</button>
              <button onClick={() => setOpen(new Set(tree.roots))}>Collapse</button>
            </div>
          )}
          {table.search && (
            <span class="hint" role="status">
              {found && `${format(found.size, "number")} of `}
              {format(rows.length, "number")} {rows.length === 1 ? "row" : "rows"}
            </span>
          )}
          {parts && <Legend parts={parts} />}
        </div>
      )}
      <table>
        <thead>
          <tr>
            {columns.map((column, i) => (
              <th
                scope="col"
                class={classOf(column)}
                title={column.hint}
                aria-sort={sort?.column !== i ? undefined : sort.descending ? "descending" : "ascending"}
              >
                <button onClick={() => sortBy(i)}>{column.title}</button>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {visible.slice(0, limit).map((row) => (
            <Fragment key={row}>
              <tr class={table.muted?.includes(row) ? "muted" : undefined}>
                {columns.map((column, i) =>
                  i === 0 && (depths || details) ? (
                    leadingCell(row)
                  ) : (
                    <TableCell cell={rows[row][i]} column={column} largest={largest[i]} cut={cuts[i]} />
                  ),
                )}
              </tr>
              {details?.[row] && open.has(row) && (
                <tr class="details">
                  <td colSpan={columns.length}>
                    <TableBlock table={details[row]} />
                  </td>
                </tr>
              )}
            </Fragment>
          ))}
        </tbody>
      </table>
      {found?.size === 0 && <p class="nothing">Nothing matches “{query}”.</p>}
      {visible.length > limit && (
        <button class="link more" onClick={() => setLimit(limit * 4)}>
          Show more ({format(visible.length - limit, "number")} left)
        </button>
      )}
      <Notes notes={table.notes} />
    </div>
  );
}

function largestIn(rows: Cell[][], column: number): number {
  return rows.reduce((most, row) => Math.max(most, Math.abs(Number(valueOf(row[column]))) || 0), 0);
}

function hasLongText(rows: Cell[][], column: number): boolean {
  return rows.some((row) => typeof row[column] === "string" && row[column].length > SHORT_TEXT);
}

interface CellProps {
  cell: Cell;
  column: Column;
  largest: number;
  cut: string;
}

function TableCell({ cell, column, largest, cut }: CellProps) {
  const value = valueOf(cell);
  if (isText(column)) {
    const text = format(value ?? "", column.unit);
    return (
      <td class={`${column.unit} ${cut}`} title={text}>
        {column.unit === "place" ? <bdi>{text}</bdi> : text}
      </td>
    );
  }
  const [text, tone] =
    column.worse && typeof value === "number"
      ? formatChange(value, column.unit, column.worse)
      : [format(value, column.unit), value ? "" : column.unit === "id" ? "" : "zero"];
  if (!column.bar && !column.parts) return <td class={tone}>{text}</td>;
  const pieces = Array.isArray(cell)
    ? column.parts!.map((part, i) => ({ ...part, size: cell[i + 1] }))
    : [{ label: column.title, color: column.worse ? tone : column.bar, size: Math.abs(Number(value)) }];
  return (
    <td class={`${tone} ${classOf(column)}`}>
      <div class="meter">
        <span>{text}</span>
        <span class="track" aria-hidden="true">
          {pieces.map(({ label, color, size }) => (
            <i
              title={`${label}: ${format(size, column.unit)}`}
              style={{ width: `${(100 * size) / (largest || 1)}%`, background: `var(--${color})` }}
            />
          ))}
        </span>
      </div>
    </td>
  );
}
