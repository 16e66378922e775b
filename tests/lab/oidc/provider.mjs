// npm's oidc-provider over HTTPS on loopback, with a login page that takes a name and no password.
// Usage: node provider.mjs SETTINGS_AS_JSON. Each start has a new signing key.

import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:https";
import { text } from "node:stream/consumers";

const { default: Provider } = await import(`${process.env.FLEETD_LAB_OIDC}/node_modules/oidc-provider/lib/index.js`);
const { port, cert, key, secret, redirect } = JSON.parse(process.argv[2]);

const groupsOf = (name) => (name === "guest" ? ["sales"] : ["staff", "ops"]);
const client = (id) => ({ client_id: id, client_secret: secret, redirect_uris: [redirect] });
const provider = new Provider(`https://localhost:${port}`, {
  clients: [client("fleetd"), client("other")],
  jwks: { keys: [generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" })] },
  claims: { profile: ["preferred_username"], email: ["email"], groups: ["groups"] },
  cookies: { keys: [secret] },
  pkce: { required: () => true },
  features: { devInteractions: { enabled: false } },
  // Its own page for errors loads fonts from elsewhere.
  renderError: (context, error) => (context.body = error),
  findAccount: (_, name) => ({
    accountId: name,
    claims: () => ({ sub: name, preferred_username: name, groups: groupsOf(name) }),
  }),
});

// It forgets who has signed in, so that one browser can be several people.
provider.use((context, next) => {
  context.req.headers.cookie = context.get("cookie").replace(/\b_session[^;]*;?/g, "");
  return next();
});

provider.use(async (context, next) => {
  if (!context.path.startsWith("/interaction/")) return next();
  const { params } = await provider.interactionDetails(context.req, context.res);
  if (context.method === "GET") {
    context.body = "<form method=post>Who are you? <input name=name></form>";
    return;
  }
  const accountId = new URLSearchParams(await text(context.req)).get("name");
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  context.status = 303;
  context.redirect(await provider.interactionResult(context.req, context.res, result));
});

// Three people get a token that the provider has really signed, and that must not be taken.
let lastToken;
provider.use(async (context, next) => {
  await next();
  if (!context.body?.id_token) return;
  const { accountId, nonce } = context.oidc.entities.AuthorizationCode;
  const issue = async (clientId, lifeSeconds) => {
    const token = new provider.IdToken({}, { ctx: context, client: await provider.Client.find(clientId) });
    token.set("sub", accountId);
    token.set("nonce", nonce);
    return token.issue({ use: "idtoken", expiresAt: Math.floor(Date.now() / 1000) + lifeSeconds });
  };
  if (accountId === "expired") context.body.id_token = await issue("fleetd", -60);
  else if (accountId === "foreign") context.body.id_token = await issue("other", 600);
  else if (accountId === "replayed") context.body.id_token = lastToken;
  else lastToken = context.body.id_token;
});

createServer({ cert, key }, provider.callback()).listen(port, "127.0.0.1", () => console.log("the provider listens"));
