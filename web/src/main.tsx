import { render } from "preact";
import { App } from "./App";

const root = document.getElementById("page")!;
root.textContent = "";
render(<App page={JSON.parse(document.getElementById("data")!.textContent!)} />, root);
