import { useLayoutEffect, useRef } from "preact/hooks";
import { Swatch } from "./Prose";

export interface Tip {
  title: string;
  lines: [label: string, value: string, color?: string][];
  note?: string;
}

/** In the window's coordinates. */
export interface Point {
  x: number;
  y: number;
}

const GAP = 14;

export function Tooltip({ tip, at }: { tip: Tip; at: Point }) {
  const box = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const { offsetWidth: width, offsetHeight: height, style } = box.current!;
    const place = (point: number, size: number, room: number) =>
      `${Math.max(0, point + size + 2 * GAP < room ? point + GAP : point - GAP - size)}px`;
    style.left = place(at.x, width, innerWidth);
    style.top = place(at.y, height, innerHeight);
  });
  return (
    <div class="tooltip" role="status" ref={box}>
      <b>{tip.title}</b>
      {tip.note && <p>{tip.note}</p>}
      {tip.lines.map(([label, value, color]) => (
        <div>
          <span>
            {color && <Swatch color={color} />}
            {label}
          </span>
          <span>{value}</span>
        </div>
      ))}
    </div>
  );
}
