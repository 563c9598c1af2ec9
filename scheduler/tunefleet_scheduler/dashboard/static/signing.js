// Signing in by a link, and out. Each gives what to tell the reader, if it has failed.
import { forget, post, remember, request, signedIn } from "./api.js";

const revoke = (name) => request(`tokens/${name}`, { method: "DELETE" });

// A link's ticket soon expires, so it is exchanged for a token of this browser's own.
export async function followLink(ticket) {
  try {
    const hasOne = signedIn()?.made && (await request("cluster").catch((error) => error.status !== 401 && Promise.reject(error)));
    const name = `dashboard-${crypto.getRandomValues(new Uint32Array(1))[0].toString(16)}`;
    if (!hasOne) remember((await post("tokens", { name, scopes: ["admin"] }, { token: ticket })).token, name);
  } catch (error) {
    // The link stays in the address, so that a reload tries it again.
    if (error.status !== 401) return `Could not sign in: ${error.message}. Then reload this page.`;
    history.replaceState(null, "", "#/");
    return "That link has expired, or is another server's. `tunefleet dashboard` on the server prints a new one.";
  }
  history.replaceState(null, "", "#/");
}

export async function signOut() {
  const made = signedIn()?.made;
  try {
    if (made) await revoke(made);
  } catch (error) {
    if (error.status !== 401) return `You are still signed in, as this browser's token ${made} could not be revoked: ${error.message}.`;
  }
  forget();
}
