// What the uPlot charts share: size, theme, axes, a tooltip, and a cursor that arrow keys move.
import { useContext, useLayoutEffect, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { rangeOf, useSetting } from "../address";
import { clamp, useSize } from "../canvas";
import { formatTick } from "../format";
import type { Unit } from "../model";
import { color, font, ThemeContext } from "../theme";
import { type Point, type Tip, Tooltip } from "./Tooltip";

const HEIGHT = 236;
const BYTE_STEPS = Array.from({ length: 56 }, (_, power) => 2 ** power);
export const WHOLE_STEPS = Array.from({ length: 30 }, (_, i) => [1, 2, 5][i % 3] * 10 ** Math.floor(i / 3));

interface Props {
  label: string;
  data: uPlot.AlignedData;
  options: () => Omit<uPlot.Options, "width" | "height">;
  tip: (index: number) => Tip;
}

export function axis(unit: Unit, more: Partial<uPlot.Axis> = {}): uPlot.Axis {
  return {
    stroke: color("muted"),
    font: font(11),
    labelFont: font(11),
    labelSize: 16,
    grid: { stroke: color("line"), width: 1 },
    ticks: { show: false },
    values: (_, ticks) => ticks.map((tick) => formatTick(tick, unit)),
    ...(unit === "bytes" && { incrs: BYTE_STEPS }),
    ...more,
  };
}

export const bottomAxis = (unit: Unit, label: string, more: Partial<uPlot.Axis> = {}) =>
  axis(unit, { label, size: 22, space: 70, grid: { show: false }, ...more });

/** A dashed line across the plot at a value, with a caption at its right end. */
export function drawLevel({ ctx, bbox }: uPlot, y: number, caption: string): void {
  if (y < bbox.top) return;
  ctx.save();
  ctx.strokeStyle = color("text");
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([4 * devicePixelRatio, 4 * devicePixelRatio]);
  ctx.stroke(new Path2D(`M${bbox.left} ${y}h${bbox.width}`));
  ctx.restore();
  drawCaption(ctx, caption, bbox.left + bbox.width, y - 9 * devicePixelRatio, "right");
}

export function drawCaption(
  ctx: CanvasRenderingContext2D,
  text: string,
  x: number,
  y: number,
  align: CanvasTextAlign,
) {
  ctx.save();
  ctx.font = font(11 * devicePixelRatio, 600);
  ctx.textAlign = align;
  ctx.textBaseline = "middle";
  ctx.lineJoin = "round";
  ctx.lineWidth = 4 * devicePixelRatio;
  ctx.strokeStyle = color("surface");
  ctx.fillStyle = color("text");
  ctx.strokeText(text, x, y);
  ctx.fillText(text, x, y);
  ctx.restore();
}

export function Chart({ label, data, options, tip }: Props) {
  const holder = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot>(null);
  const theme = useContext(ThemeContext);
  const { width } = useSize(holder);
  const [zoom, setZoom] = useSetting("zoom", true);
  const [cursor, setCursor] = useState<Point & { index: number }>();

  useLayoutEffect(() => {
    if (!width) return;
    const own = options();
    const follow = ({ cursor: { idx, left = 0, top = 0 }, over }: uPlot) => {
      const box = over.getBoundingClientRect();
      setCursor(idx == null || left < 0 ? undefined : { index: idx, x: box.left + left, y: box.top + top });
    };
    const zoomed = rangeOf(zoom);
    const remember = (plot: uPlot, scale: string) => {
      const { min = 0, max = 0 } = plot.scales.x;
      if (scale === "x")
        setZoom(
          min <= data[0][0] && max >= data[0][data[0].length - 1]
            ? ""
            : `${+min.toFixed(3)}_${+max.toFixed(3)}`,
        );
    };
    const made = new uPlot(
      {
        ...own,
        width,
        height: HEIGHT,
        padding: [18, 12, 0, 0],
        legend: { show: false },
        cursor: { y: false, points: { show: false } },
        hooks: { ...own.hooks, setCursor: [follow], setScale: [remember] },
      },
      data,
      holder.current!,
    );
    if (zoomed) made.setScale("x", { min: zoomed[0], max: zoomed[1] });
    plot.current = made;
    return () => made.destroy();
  }, [width, theme, data]);

  const move = (event: KeyboardEvent) => {
    // Only the values that the zoom shows have a place for the cursor.
    const [first, last] = plot.current!.series[0].idxs ?? [0, data[0].length - 1];
    const [at, stride] = [cursor?.index ?? first - 1, event.shiftKey ? 10 : 1];
    const target = { ArrowLeft: at - stride, ArrowRight: at + stride, Home: first, End: last }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    const left = plot.current!.valToPos(data[0][clamp(target, first, last)], "x");
    plot.current!.setCursor({ left, top: HEIGHT / 4 });
  };

  return (
    <div class="chart">
      <div
        ref={holder}
        style={{ height: `${HEIGHT}px` }}
        role="application"
        aria-label={`${label}. The arrow keys read its values.`}
        tabIndex={0}
        onKeyDown={move}
        onBlur={() => plot.current?.setCursor({ left: -10, top: -10 })}
      />
      {cursor && <Tooltip tip={tip(cursor.index)} at={cursor} />}
    </div>
  );
}
