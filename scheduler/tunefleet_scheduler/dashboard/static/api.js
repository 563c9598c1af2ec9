const STORED = "tunefleet.sign-in";

export class Refusal extends Error {
  constructor(status, detail, causes = []) {
    super(detail);
    this.status = status;
    this.causes = causes;
  }
}

// `made` names a token that a sign-in link created for this browser.
export const signedIn = () => JSON.parse(localStorage.getItem(STORED));
export const remember = (token, made) => localStorage.setItem(STORED, JSON.stringify({ token, made }));
export const forget = () => localStorage.removeItem(STORED);

let serverAheadMs = 0;
// This browser's own clock may be wrong.
export const serverTime = () => Date.now() + serverAheadMs;

export async function request(path, { token = signedIn()?.token, headers, ...options } = {}) {
  if (!/^[!-~]+$/.test(token ?? "")) throw new Refusal(401, "that is not a token");
  let response;
  try {
    response = await fetch(`v1/${path}`, { ...options, headers: { ...headers, Authorization: `Bearer ${token}` } });
  } catch {
    throw new Refusal(0, "the server does not answer; check that `tunefleet up` is still running");
  }
  if (response.headers.has("Date")) serverAheadMs = new Date(response.headers.get("Date")) - Date.now();
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Refusal(response.status, problem.detail ?? `the server answered ${response.status}; see its log`, problem.errors);
}

export const get = async (path, options) => (await request(path, options)).json();

export function post(path, body, options) {
  return get(path, { method: "POST", body: body instanceof Blob ? body : JSON.stringify(body), ...options });
}

export async function all(path) {
  const items = [];
  for (let cursor = ""; cursor !== null; ) {
    const page = await get(`${path}?limit=1000${cursor}`);
    items.push(...page.items);
    cursor = page.next && `&cursor=${page.next}`;
  }
  return items;
}

// A plain link could not send the token.
export async function download(path, name) {
  const address = URL.createObjectURL(await (await request(path)).blob());
  Object.assign(document.createElement("a"), { href: address, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
  return "Downloaded";
}
