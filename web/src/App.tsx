import { useLayoutEffect, useRef } from "preact/hooks";
import { Blocks } from "./blocks/Blocks";
import type { Page } from "./model";
import { moved, OpenView, useOpenView } from "./navigation";
import { ThemeContext, useThemeSwitch } from "./theme";

export function App({ page }: { page: Page }) {
  const { views } = page;
  const [theme, switchTheme] = useThemeSwitch();
  const [index, open] = useOpenView(views);
  const tabs = useRef<HTMLDivElement>(null);
  const focusOn = (next: number) => {
    open(next);
    (tabs.current!.children[next] as HTMLElement).focus();
  };

  useLayoutEffect(() => {
    const shortcut = (event: KeyboardEvent) => {
      const typing = (event.target as Element).matches("input, select");
      if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
      if (/^[1-9]$/.test(event.key) && views[+event.key - 1]) focusOn(+event.key - 1);
      const search = document.querySelector<HTMLElement>("input[type=search]");
      if (event.key === "/" && search) {
        event.preventDefault();
        search.focus();
      }
    };
    addEventListener("keydown", shortcut);
    return () => removeEventListener("keydown", shortcut);
  }, []);

  const arrows = (event: KeyboardEvent) => {
    const next = moved(event.key, index, views.length);
    if (next === undefined) return;
    event.preventDefault();
    focusOn(next);
  };

  return (
    <ThemeContext.Provider value={theme}>
      <header>
        <div class="masthead">
          <svg class="logo" viewBox="0 0 16 16" aria-hidden="true">
            <path d="M1 2h14v3H1zM1 6.5h9v3H1zM1 11h5v3H1z" />
          </svg>
          <h1 title={page.title}>{page.title}</h1>
          <span class="subtitle">{page.subtitle}</span>
        </div>
        <div role="tablist" aria-label="Views" ref={tabs} onKeyDown={arrows}>
          {views.map((view, i) => (
            <button
              role="tab"
              id={`tab-${i}`}
              aria-selected={i === index}
              aria-controls="view"
              aria-keyshortcuts={`${i + 1}`}
              tabIndex={i === index ? 0 : -1}
              class={view.blocks[0]?.type === "empty" ? "vacant" : undefined}
              onClick={() => open(i)}
            >
              {view.title}
            </button>
          ))}
        </div>
        <button class="theme" aria-label="Switch between light and dark" onClick={switchTheme}>
          <svg viewBox="0 0 16 16" aria-hidden="true">
            <circle cx="8" cy="8" r="6.25" fill="none" stroke-width="1.5" />
            <path d="M8 2a6 6 0 0 1 0 12z" stroke="none" />
          </svg>
        </button>
      </header>
      <main>
        <div id="view" role="tabpanel" class="stack" aria-labelledby={`tab-${index}`} key={index}>
          <OpenView.Provider value={(title) => focusOn(views.findIndex((view) => view.title === title))}>
            <Blocks blocks={views[index].blocks} />
          </OpenView.Provider>
        </div>
      </main>
      <footer>
        opscope {page.version} · <kbd>1</kbd>–<kbd>{views.length}</kbd> open a view · <kbd>/</kbd> searches
      </footer>
    </ThemeContext.Provider>
  );
}
