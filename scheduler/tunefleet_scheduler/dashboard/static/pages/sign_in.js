import { remember, request } from "../api.js";
import { h, muted, notice, update } from "../dom.js";
import { field, form, input } from "../forms.js";

export function showSignIn(page, onSignedIn) {
  const token = input({ type: "password", required: true, autocomplete: "current-password" });
  const alert = h("div");

  async function signIn() {
    try {
      await request("cluster", { token: token.value.trim() });
    } catch (error) {
      const cause = error.status === 401 ? "that token was refused; copy it again" : error.message;
      token.select();
      return update(alert, notice("error", `Could not sign in: ${cause}.`));
    }
    remember(token.value.trim());
    if (location.hash.startsWith("#sign-in=")) history.replaceState(null, "", "#/");
    onSignedIn();
  }

  page.title = "Sign in";
  page.narrow();
  page.body.append(
    alert,
    h(
      "section",
      {},
      muted("Open the link that ", h("code", {}, "tunefleet up"), " printed, or paste a token. On the server, ",
        h("code", {}, "tunefleet token show"), " prints the admin's."),
      form(signIn, field("Token", token), h("div", { class: "actions" }, h("button", { class: "primary" }, "Sign in"))),
    ),
  );
  token.focus();
}
