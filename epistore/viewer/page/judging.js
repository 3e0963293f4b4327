// What a person decides about the open episode, as changes to save.

/** @import { Listing, Mark, Span } from "./types" */
/** @import { EpisodeView } from "./episode.js" */
/** @import { Saves } from "./saves.js" */
import { byId } from "./dom.js";
import { within } from "./spans.js";
import { counted, stepsText, taskText } from "./wording.js";

/** The button of each verdict. @type {Record<string, [Mark, boolean]>} */
const VERDICTS = {
  keep: ["rejected", false],
  reject: ["rejected", true],
  success: ["success", true],
  failure: ["success", false],
};

export class Judging {
  #view;
  #saves;
  #isReadOnly;
  #task = byId("task", HTMLInputElement);
  #subtask = byId("subtask", HTMLInputElement);
  /** @type {(task: string) => void} Saves against what was shown before the typing began. */
  #correctTask = () => {};

  /**
   * @param {EpisodeView} view
   * @param {Saves} saves
   * @param {boolean} isReadOnly
   */
  constructor(view, saves, isReadOnly) {
    this.#view = view;
    this.#saves = saves;
    this.#isReadOnly = isReadOnly;
    view.addEventListener("change", () => this.#render());
    saves.addEventListener("change", () => this.#render());
    this.#task.onchange = () => this.#correctTask(this.#task.value);
    this.#task.onblur = () => this.#render();
    this.#task.onkeydown = ({ key, isComposing }) => {
      if (key === "Escape") this.#task.value = this.#task.defaultValue;
      if (key === "Enter" && !isComposing) this.#task.blur();
    };
    byId("labelling").onsubmit = (event) => {
      event.preventDefault();
      this.#labelSubtask(this.#subtask.value.trim());
    };
  }

  /**
   * Returns whether there was an episode to judge.
   * @param {string} verdict
   */
  judge(verdict) {
    const episode = this.#view.open?.episode;
    if (!episode) return false;
    const [name, after] = VERDICTS[verdict];
    const before = this.#saves.marks(episode)[name];
    const summary = `Episode ${episode.number}: ${verdict}`;
    const attrs = [{ id: episode.id, name, before, after }];
    if (before !== after) this.#saves.add({ summary, attrs, labels: [] });
    return true;
  }

  /** Masks the selection, or unmasks it if all of it is masked. */
  toggleMask() {
    const isMasked = this.#isSelectionMasked();
    this.#labeller("masks")(isMasked, isMasked ? "unmask" : "mask");
    this.#view.open?.timeline.select(null);
  }

  /**
   * Asks first.
   * @param {Listing} listing
   */
  rejectAll({ ids, rejected }) {
    const attrs = ids
      .map((id, at) => ({
        id,
        name: /** @type {Mark} */ ("rejected"),
        before: rejected[at],
        after: true,
      }))
      .filter(({ before }) => before !== true);
    const kept = attrs.filter(({ before }) => before === false).length;
    const episodes = counted(attrs.length, "episode");
    byId("confirm-title").textContent = `Reject ${episodes}?`;
    byId("confirm-kept").textContent = kept ? `That includes ${kept} that you kept.` : "";
    byId("confirm-reject", HTMLButtonElement).disabled = !attrs.length;
    byId("confirm-reject").onclick = () =>
      this.#saves.add({ summary: `Reject ${episodes}`, attrs, labels: [] });
    byId("confirm", HTMLDialogElement).showModal();
  }

  /** @param {string} subtask */
  #labelSubtask(subtask) {
    this.#labeller("subtask")(subtask, subtask ? `label “${subtask}” on` : "clear the subtask of");
    this.#subtask.value = "";
    this.#subtask.blur();
    this.#view.open?.timeline.select(null);
  }

  /**
   * What labels some steps, by default the selection, against what is shown of them now.
   * @param {string} field
   * @param {number[] | null | undefined} steps
   * @returns {(value: string | boolean, verb: string) => void}
   */
  #labeller(field, steps = this.#view.open?.timeline.selection) {
    const episode = this.#view.open?.episode;
    if (!episode || !steps) return () => {};
    const [{ id, length, number }, [start, stop]] = [episode, steps];
    const before = within(this.#saves.bands(episode).get(field) ?? [], start, stop);
    return (value, verb) =>
      this.#saves.add({
        summary: `Episode ${number}: ${verb} ${stepsText(start, stop)}`,
        attrs: [],
        labels: [{ id, length, field, before, after: [[start, stop, value]] }],
      });
  }

  #isSelectionMasked() {
    const { episode, timeline } = this.#view.open ?? {};
    if (!episode || !timeline?.selection) return false;
    const masks = this.#saves.bands(episode).get("masks") ?? [];
    return within(masks, ...timeline.selection).every(([, , isValid]) => !isValid);
  }

  #render() {
    const enable = (/** @type {string} */ id, /** @type {unknown} */ isEnabled) =>
      byId(id).toggleAttribute("disabled", this.#isReadOnly || !isEnabled);
    enable("undo", this.#saves.canUndo);
    if (!this.#view.open) return;
    const { episode, timeline } = this.#view.open;
    const marks = this.#saves.marks(episode);
    for (const [verdict, [name, value]] of Object.entries(VERDICTS)) {
      enable(verdict, true);
      byId(verdict).ariaPressed = String(marks[name] !== null && Boolean(marks[name]) === value);
    }
    for (const id of ["mask", "subtask", "label"]) enable(id, timeline.selection);
    byId("mask-verb").textContent = this.#isSelectionMasked() ? "Unmask" : "Mask";
    const known = byId("subtasks", HTMLDataListElement);
    const listed = new Set([...known.options].map((option) => option.value));
    for (const [, , value] of this.#saves.bands(episode).get("subtask")?.slice(0, 100) ?? []) {
      if (value && !listed.has(String(value))) known.append(new Option(String(value)));
      listed.add(String(value));
    }
    if (document.activeElement === this.#task) return;
    this.#task.readOnly = this.#isReadOnly;
    const { id, length, number } = episode;
    const before = this.#saves.bands(episode).get("task") ?? [];
    const shown = taskText(before[0]?.[2] ?? marks.task);
    this.#task.value = this.#task.defaultValue = shown;
    this.#correctTask = (task) => {
      // Where the task changes within the episode, the other tasks stay on their steps.
      /** @type {Span[]} */
      const after = before.map(([start, stop, text]) => [
        start,
        stop,
        text === shown ? task : text,
      ]);
      this.#saves.add({
        summary: `Episode ${number}: task “${task}”`,
        attrs:
          taskText(marks.task) === shown
            ? [{ id, name: "task", before: marks.task, after: task }]
            : [],
        labels: before.length ? [{ id, length, field: "task", before, after }] : [],
      });
    };
  }
}
