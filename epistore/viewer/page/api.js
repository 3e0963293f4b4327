// Every address is relative, and so starts with the token that the page's own address has.

/** @import { Change, Curves, Episode, Filter, Listing, Overview, Row, Stretch } from "./types" */

/** The store no longer holds what a change was made from. */
export class Conflict extends Error {
  /** @param {{ error: string, overwriting: Change }} reply */
  constructor(reply) {
    super(reply.error);
    this.overwriting = reply.overwriting;
  }
}

/**
 * @param {string} name
 * @param {object} request
 * @param {AbortSignal | null} signal
 */
async function ask(name, request, signal = null) {
  const options = { method: "POST", body: JSON.stringify(request), signal };
  const reply = await fetch(`api/${name}`, options).catch(() => {
    throw new Error("The server does not answer. Is `epistore view` still running?");
  });
  if (reply.ok) return reply;
  if (reply.status === 409) throw new Conflict(await reply.json());
  throw new Error(await reply.text());
}

/** @returns {Promise<Overview>} */
export const overview = async () => (await ask("overview", {})).json();

/** @type {(filter: Filter) => Promise<Listing>} */
export const listing = async (filter) =>
  (await ask("listing", { ...filter, reverse: Boolean(filter.reverse) })).json();

/** @type {(ids: string[]) => Promise<Row[]>} */
export const rows = async (ids) => (await ask("rows", { ids })).json();

/** @type {(id: string) => Promise<Episode>} */
export const episode = async (id) => (await ask("episode", { id })).json();

/**
 * @param {{ id: string, field: string, steps: number[], dimensions: number[] }} request
 * @param {AbortSignal} signal
 * @returns {Promise<Curves>}
 */
export const curves = async (request, signal) => (await ask("curves", request, signal)).json();

/** @type {(change: Change) => Promise<{ version: number }>} */
export const save = async (change) => (await ask("save", change)).json();

/** @param {string} id */
export const thumbnailAddress = (id) => `thumbnail?${new URLSearchParams({ id })}`;

/**
 * The reply is the size of a JSON header, the header, and the pieces end to end.
 * @param {{ id: string, camera: string, step: number, takesVideo: boolean }} request
 * @param {AbortSignal} signal
 * @returns {Promise<Stretch>}
 */
export async function stretch(request, signal) {
  const bytes = await (await ask("frames", request, signal)).arrayBuffer();
  let end = 4 + new DataView(bytes).getUint32(0, true);
  const { sizes, ...header } = JSON.parse(new TextDecoder().decode(bytes.slice(4, end)));
  const pieces = sizes.map((/** @type {number} */ size) => {
    end += size;
    return new Uint8Array(bytes, end - size, size);
  });
  return { ...header, pieces };
}
