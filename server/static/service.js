// Requests to the service, with the user's token. Each failure is told in words.

const PATIENCE_SECONDS = 5;
const LONGEST_TOKEN = 4096;

// The service cannot be reached, or is not itself. It may pass.
export class Outage extends Error {}
export class NeedsToken extends Error {}

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (text) => sessionStorage.setItem("token", text),
  forget: () => sessionStorage.removeItem("token"),
};

function authorization() {
  const text = token.get();
  if (!text) return {};
  if (/\p{Cc}/u.test(text) || text.length > LONGEST_TOKEN) throw new NeedsToken(); // no header holds it
  // A header is bytes, which `fetch` takes as one character each.
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(text))}` };
}

// Returns the answer's text, once that is known to be the service's own JSON.
export async function requestText(path, { headers, seconds = PATIENCE_SECONDS, ...options } = {}) {
  const settings = { ...options, headers: { ...headers, ...authorization() } };
  let response, text, answer;
  try {
    response = await fetch(`v1/${path}`, { ...settings, signal: AbortSignal.timeout(1000 * seconds) });
    text = await response.text();
  } catch (error) {
    const isHung = ["TimeoutError", "AbortError"].includes(error.name);
    throw new Outage(isHung ? `The service has not answered for ${seconds} s.` : "The service cannot be reached.");
  }
  try {
    answer = JSON.parse(text);
  } catch {
    answer = null;
  }
  if (!answer || !(response.ok || typeof answer.detail === "string")) {
    const status = `${response.status} ${response.statusText}`.trim();
    throw new Outage(`Something other than the service answered, perhaps a proxy (${status}).`);
  }
  if (response.status === 401) throw new NeedsToken();
  if (response.status >= 500) throw new Outage(`The service cannot answer: ${answer.detail}.`);
  if (!response.ok) throw new Error(answer.detail);
  return text;
}

export const request = async (path, options) => JSON.parse(await requestText(path, options));

export const query = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value));
