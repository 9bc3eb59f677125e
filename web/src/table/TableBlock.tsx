import { Fragment } from "preact";
import { useContext, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { Place, slug, useSetting } from "../address";
import { Name } from "../blocks/Name";
import { Legend, Notes } from "../blocks/Prose";
import { Search } from "../blocks/Search";
import { useSize } from "../canvas";
import { format } from "../format";
import type { Table } from "../model";
import { Navigate } from "../navigation";
import { settingsFor } from "../timeline/calls";
import { classOf, measure, type Measured, TableCell } from "./Cells";
import { useFolding } from "./folding";
import { impliedOf, search, treeOf, valueOf, visibleRows } from "./rows";

const PAGE = 100;

/** Where the columns do not fit, the main figure moves up beside the name, and the rest scroll. */
function withMainFirst([name, ...others]: Measured[]): Measured[] {
  const main = others.find((column) => column.bar || column.parts) ?? others.find((column) => !column.isText);
  return main ? [name, main, ...others.filter((column) => column !== main)] : [name, ...others];
}

export function TableBlock({ table }: { table: Table }) {
  const { rows, depths, details, calls } = table;
  const [place, { views, open }] = [useContext(Place), useContext(Navigate)];
  const tree = useMemo(() => treeOf(table), [table]);
  const measured = useMemo(() => measure(table, tree), [table]);
  const [order, setOrder] = useSetting("sort");
  const [query, setQuery] = useSetting("search");
  const [more, setMore] = useSetting("rows");
  const found = useMemo(() => (table.search ? search(table, tree, query) : undefined), [query]);
  const { isOpen, toggle, setAll, forgetSearch } = useFolding(tree, found);
  const scroller = useRef<HTMLDivElement>(null);
  const { width } = useSize(scroller);
  const [tightAt, setTightAt] = useState(-1);
  useLayoutEffect(() => {
    if (width && scroller.current!.scrollWidth > width + 1) setTightAt(width);
  });

  const sorted = measured.find((column) => slug(column.title) === order.replace(/^-/, ""));
  const sort = sorted && { column: sorted.index, descending: order.startsWith("-") };
  const visible = visibleRows(table, tree, isOpen, sort, found);
  const limit = Math.max(PAGE, Number(more) || 0);
  const isTight = tightAt === width;
  const columns = isTight ? withMainFirst(measured) : measured;
  const parts = columns.find((column) => column.parts)?.parts;

  const sortBy = (column: Measured) => {
    const descending = column === sorted ? !sort!.descending : !column.isText;
    setOrder((descending ? "-" : "") + slug(column.title));
  };

  const showMore = () => {
    // The button goes when the last rows come.
    if (visible.length <= limit * 4) scroller.current!.focus({ preventScroll: true });
    setMore(`${limit * 4}`);
  };

  const leadingCell = (row: number) => {
    const { unit, peers, isLong } = columns[0];
    const name = format(valueOf(rows[row][0]), unit);
    const opens = tree.children[row].length > 0 || !!details?.[row];
    const label = (
      <Name
        name={name}
        peers={peers}
        implied={impliedOf(table, tree, row)}
        wraps={!depths}
        inButton={opens}
      />
    );
    return (
      <td
        class={`${unit} lead${isLong || depths ? " long" : ""}`}
        style={{ "--depth": `${depths?.[row] ?? 0}` }}
      >
        <div>
          {opens ? (
            <button class="opener" aria-label={name} aria-expanded={isOpen(row)} onClick={() => toggle(row)}>
              {label}
            </button>
          ) : (
            <span class={depths || details ? "leaf" : "plain"}>{label}</span>
          )}
          {!!calls?.[row] && (
            <button
              class="to-call"
              title="Show its longest call on the timeline"
              aria-label="Show its longest call on the timeline"
              onClick={() => open("Timeline", settingsFor(views, calls[row]))}
            >
              <svg viewBox="0 0 16 16" aria-hidden="true">
                <path d="M1 3h9v2.5H1zM4 6.8h11v2.5H4zM6 10.6h5v2.5H6z" />
              </svg>
            </button>
          )}
        </div>
      </td>
    );
  };

  return (
    <div class="table">
      {(table.search || parts) && (
        <div class="toolbar">
          {table.search && (
            <Search
              label={`Search ${table.search}`}
              query={query}
              onChange={(next) => (forgetSearch(), setQuery(next))}
            />
          )}
          {depths && (
            <div class="segments">
              <button onClick={() => setAll(true)}>Expand all</button>
              <button onClick={() => setAll(false)}>Collapse</button>
            </div>
          )}
          {table.search && (
            <span class="hint" role="status">
              {found && `${format(found.matches.size, "number")} of `}
              {format(rows.length, "number")} {rows.length === 1 ? "row" : "rows"}
            </span>
          )}
          {parts && <Legend parts={parts} />}
        </div>
      )}
      {isTight && <p class="hint sideways">Scroll sideways for more columns →</p>}
      <div class={isTight ? "rows tight" : "rows"} ref={scroller} tabIndex={-1}>
        <table>
          <thead>
            <tr>
              {columns.map((column) => (
                <th
                  key={column.index}
                  scope="col"
                  class={classOf(column)}
                  title={column.hint}
                  aria-sort={column !== sorted ? undefined : sort!.descending ? "descending" : "ascending"}
                >
                  <button onClick={() => sortBy(column)}>{column.title}</button>
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {visible.slice(0, limit).map((row) => (
              <Fragment key={row}>
                <tr class={table.muted?.includes(row) ? "muted" : undefined}>
                  {columns.map((column, i) =>
                    i === 0 && column.isText ? (
                      leadingCell(row)
                    ) : (
                      <TableCell key={column.index} cell={rows[row][column.index]} column={column} />
                    ),
                  )}
                </tr>
                {details?.[row] && isOpen(row) && (
                  <tr class="details">
                    <td colSpan={columns.length}>
                      <div style={{ width: `${width}px` }}>
                        <Place.Provider value={`${place}${tree.ids[row]}.`}>
                          <TableBlock table={details[row]} />
                        </Place.Provider>
                      </div>
                    </td>
                  </tr>
                )}
              </Fragment>
            ))}
          </tbody>
        </table>
      </div>
      {found?.matches.size === 0 && <p class="nothing">Nothing matches “{query}”.</p>}
      {visible.length > limit && (
        <button class="link more" onClick={showMore}>
          Show more ({format(visible.length - limit, "number")} left)
        </button>
      )}
      <Notes notes={table.notes} />
    </div>
  );
}
