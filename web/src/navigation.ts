import { createContext } from "preact";
import { useLayoutEffect, useState } from "preact/hooks";
import type { View } from "./model";

/** Opens the view that has this title. */
export const OpenView = createContext<(title: string) => void>(() => {});

const anchor = (view: View) => `#${view.title.toLowerCase().replaceAll(" ", "-")}`;

/** The open view's index, kept in the address so that a link or the back button finds it. */
export function useOpenView(views: View[]): [number, (index: number) => void] {
  const addressed = () => Math.max(0, views.map(anchor).indexOf(location.hash));
  const [index, setIndex] = useState(addressed);
  useLayoutEffect(() => addEventListener("hashchange", () => setIndex(addressed())), []);
  const open = (next: number) => {
    setIndex(next);
    scrollTo(0, 0);
    // A notebook's frame has no address of its own.
    if (window.parent === window) location.hash = anchor(views[next]);
  };
  return [index, open];
}

/** Where an arrow key, Home or End leads from `index` in a row of `count` things. */
export function moved(key: string, index: number, count: number): number | undefined {
  const targets: Record<string, number> = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 };
  return key in targets ? (targets[key] + count) % count : undefined;
}
