// Follows one stream of an attempt's output, from its agent or else from the stored tail.

import { live, read } from "./asking.js";
import { h } from "./dom.js";
import { choice, loaded, note, panel } from "./parts.js";

const FIRST_LINES = 500;
const MAX_CHARACTERS = 200_000;
const MAX_BEHIND_BYTES = 1 << 20;
const COLOUR_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

export function logPanel(instance, route) {
  const attempts = [...instance.earlier, instance].filter((each) => each.machine);
  if (!attempts.length) return panel("Output", null, note(`${instance.id} has not started.`));
  const { attempt, machine } = attempts.find((each) => `attempt ${each.attempt}` === route.get("attempt")) ?? attempts.at(-1);
  const stream = route.get("stream") === "stderr" ? "stderr" : "stdout";
  const which = { instance: instance.id, attempt, stream };
  const choices = [
    `of ${instance.id}`,
    attempts.length > 1 && choice(route, "attempt", attempts.map((each) => `attempt ${each.attempt}`), `attempt ${attempt}`),
    choice(route, "stream", ["stdout", "stderr"], stream),
  ];
  return panel("Output", choices, loaded(live(JSON.stringify(which), 1, (log) => follow(machine, which, log)), (log) => [
    log.remark && note(log.remark),
    log.text ? h("div.log", h("pre", asShown(log.text))) : note(`Nothing has been written to ${stream}.`),
  ]));
}

async function follow(machine, which, log) {
  if (log?.ended) return log;
  const goesOn = log?.position != null;
  let chunk;
  try {
    chunk = await read("logs", { machine, request: { ...which, ...(goesOn ? log.position : { tail: FIRST_LINES }) } });
  } catch (error) {
    if (goesOn || !["unavailable", "not_found"].includes(error.code)) throw error;
    const tail = await read("log-tail", which).catch(() => Promise.reject(error));
    const text = new TextDecoder().decode(bytesOf(tail));
    return { text, ended: tail.ended, remark: `This is only the stored tail: ${error.message}` };
  }
  const joins = goesOn && chunk.offset === log.next;
  const decoder = joins ? log.decoder : new TextDecoder();
  const text = (joins ? log.text : "") + decoder.decode(bytesOf(chunk), { stream: !chunk.ended });
  const cut = (joins ? log.remark : chunk.offset > 0) || text.length > MAX_CHARACTERS;
  return {
    decoder,
    text: text.slice(-MAX_CHARACTERS),
    ended: chunk.ended,
    next: chunk.next,
    remark: cut ? "Earlier output is left out; see gpufleet logs." : null,
    position: nextPosition(chunk),
  };
}

// Behind a task that writes faster than this reads, it skips ahead.
const nextPosition = ({ next, size }) =>
  size - next > MAX_BEHIND_BYTES ? { offset: size - MAX_CHARACTERS } : { offset: next };

const bytesOf = ({ data }) => Uint8Array.from(atob(data), (character) => character.charCodeAt(0));

// As a terminal would leave it: no colour codes, and of a progress bar only its last state.
const asShown = (text) =>
  text.replace(COLOUR_CODES, "").split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
