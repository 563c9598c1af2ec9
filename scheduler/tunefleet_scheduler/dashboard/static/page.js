// What every page has: a title, a place for errors, and refreshing that ends when the reader leaves.
import { forget } from "./api.js";
import { h, notice, update } from "./dom.js";

const SHORTEST_PAUSE_MS = 1000;
// The server may share its cores with a device, so slow answers are asked for less often.
const PAUSE_PER_MS_OF_WORK = 10;
const FEEDBACK_MS = 2500;

// Above whichever page is open, until the next one.
export const announce = (message) => update(document.getElementById("announcement"), message);

export function reportIfSignedOut(error) {
  if (error?.status !== 401) return;
  forget();
  dispatchEvent(new CustomEvent("refused"));
}

export class Page {
  isOpen = true;
  #heading = h("h1", { tabindex: -1 });
  #problems = new Map();
  #main;
  #alerts = h("div");
  #status = h("div", { role: "status", class: "unseen" });
  actions = h("div", { class: "title" });
  body = h("div");

  constructor(main) {
    this.#main = main;
    main.className = "";
    main.replaceChildren(h("div", { class: "title" }, this.#heading, this.actions), this.#alerts, this.#status, this.body);
    this.#heading.focus({ preventScroll: true });
  }

  narrow() {
    this.#main.className = "narrow";
  }

  set title(text) {
    update(this.#heading, text);
    if (this.isOpen) document.title = `${text} · tunefleet`;
  }

  // Shows what went wrong until the same work succeeds. Returns the error, if any.
  async attempt(what, work) {
    let failure;
    try {
      await work();
      this.#problems.delete(what);
    } catch (error) {
      failure = error;
      this.#problems.set(what, `Could not ${what}: ${error.message}`);
    }
    if (this.isOpen) reportIfSignedOut(failure);
    update(this.#alerts, [...this.#problems.values()].map((text) => notice("error", text)));
    return failure;
  }

  // It cannot be pressed again while its work goes on, and then shows for a moment what that returns.
  button(label, what, work, attributes = {}) {
    const onclick = async ({ currentTarget: pressed }) => {
      if (pressed.dataset.says === "Working…") return;
      const say = (text) => (text ? (pressed.dataset.says = text) : delete pressed.dataset.says);
      clearTimeout(pressed.timer);
      say("Working…");
      if (await this.attempt(what, async () => say(await work()))) say(null);
      update(this.#status, pressed.dataset.says);
      pressed.timer = setTimeout(say, FEEDBACK_MS);
    };
    return h("button", { type: "button", onclick, ...attributes }, label);
  }

  // Until `refresh` returns false, or the server refuses for good.
  async repeat(what, refresh) {
    let goesOn = true;
    while (this.isOpen && goesOn) {
      const started = performance.now();
      if (!document.hidden) {
        const failure = await this.attempt(what, async () => (goesOn = (await refresh()) !== false));
        if (failure?.status >= 400 && failure.status < 500) return this.body.replaceChildren(wayBack());
      }
      const pause = Math.max(SHORTEST_PAUSE_MS, PAUSE_PER_MS_OF_WORK * (performance.now() - started));
      await new Promise((resolve) => setTimeout(resolve, Math.min(pause, 20_000)));
    }
  }
}

const wayBack = () => h("p", { class: "empty" }, h("a", { href: "#/" }, "Back to the jobs"));
