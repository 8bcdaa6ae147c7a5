// Asks the server, and keeps fresh whatever the page is showing.

const TOKEN = new URLSearchParams(location.search).get("token");
const entries = new Map();
let used = new Set();

export class Refusal extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

export async function ask(path, body, timeoutS) {
  let response, text;
  try {
    response = await fetch(`api/${path}`, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${TOKEN}` },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(timeoutS * 1000),
    });
    text = await response.text();
  } catch {
    throw new Refusal("no_server", "gpufleet web does not answer");
  }
  if (!response.headers.get("Content-Type")?.startsWith("application/json")) {
    throw new Refusal(response.status === 403 ? "no_token" : "internal", text.trim());
  }
  const answer = JSON.parse(text);
  if (answer.error) throw new Refusal(answer.error.code, answer.error.message);
  return answer;
}

export const read = (verb, request) => ask(`read/${verb}`, request, 30);

// Gives {value, error} as they are now, and has `load(value)` run if they are older than `everyS`.
// The value outlasts an error. The event "fresh" tells when either has changed.
export function live(key, everyS, load) {
  if (!entries.has(key)) entries.set(key, { due: 0 });
  const entry = entries.get(key);
  used.add(key);
  if (entry.due <= performance.now()) {
    entry.due = Infinity;
    load(entry.value)
      .then((value) => Object.assign(entry, { value, error: undefined }))
      .catch((error) => Object.assign(entry, { error }))
      .then(() => {
        entry.due = performance.now() + everyS * 1000;
        setTimeout(() => entries.get(key) === entry && dispatchEvent(new Event("fresh")), everyS * 1000 + 5);
        dispatchEvent(new Event("fresh"));
      });
  }
  return entry;
}

export const liveRead = (verb, request, everyS) =>
  live(JSON.stringify([verb, request]), everyS, () => read(verb, request));

// Call it after each drawing.
export function forgetUnused() {
  for (const key of entries.keys()) if (!used.has(key)) entries.delete(key);
  used = new Set();
}
