//! The authorization code flow with the provider. It is asked only while someone signs in.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::text::{abridge, printable};
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreClientAuthMethod, CoreErrorResponseType, CoreGenderClaim, CoreIdToken,
    CoreIdTokenVerifier, CoreJsonWebKeySet, CoreProviderMetadata, CoreTokenResponse,
};
use openidconnect::{
    AuthType, AuthorizationCode, ClaimsVerificationError, ClientId, ClientSecret, CsrfToken, DiscoveryError,
    EndpointMaybeSet, EndpointNotSet, EndpointSet, Nonce, OAuth2TokenResponse, PkceCodeChallenge, PkceCodeVerifier,
    RedirectUrl, RequestTokenError, Scope, SubjectIdentifier, TokenResponse, UserInfoClaims,
};
use tokio::sync::Mutex;

use super::attempt::Attempt;
use super::claims::{Claims, Person};
use super::settings::{OidcSettings, is_private};
use super::transport::{Transport, root_cause};
use crate::api::ProviderInfo;
use crate::error::{Error, Result};

/// The console's page that the provider sends a browser back to.
pub(crate) const RETURN_PAGE: &str = "/sign-in/return";
/// Anyone can begin a sign-in, and must not be able to flood the provider that way.
const DISCOVERY_PAUSE: Duration = Duration::from_secs(2);
const QUOTED_LENGTH: usize = 300;

type Client =
    CoreClient<EndpointSet, EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointMaybeSet, EndpointMaybeSet>;
type Discovery = Result<Arc<Discovered>, Problem>;

/// What the provider says about itself.
struct Discovered {
    metadata: CoreProviderMetadata,
    client: Client,
    transport: Transport,
}

pub(crate) struct Provider {
    pub(super) settings: OidcSettings,
    last_discovery: Mutex<Option<(Instant, Discovery)>>,
}

impl Provider {
    pub(super) fn new(settings: OidcSettings) -> Self {
        Self { settings, last_discovery: Mutex::default() }
    }

    pub fn info(&self) -> ProviderInfo {
        let name = self.settings.issuer.url().host_str().unwrap_or_default().into();
        ProviderInfo { name, console_url: self.settings.console_url.clone() }
    }

    /// Puts a wrong setting in the log before anyone has tried to sign in.
    pub(super) async fn check(&self) {
        if self.discovered().await.is_ok() {
            let OidcSettings { issuer, console_url, .. } = &self.settings;
            log::info!("people sign in through {}, which must allow {console_url}{RETURN_PAGE}", issuer.as_str());
        }
    }

    /// Where the browser goes to sign in.
    pub async fn address_for(&self, attempt: &Attempt) -> Result<String> {
        let discovered = self.discovered().await?;
        let (state, nonce) = (CsrfToken::new(attempt.state().to_string()), Nonce::new(attempt.nonce()));
        let challenge = PkceCodeChallenge::from_code_verifier_sha256(&PkceCodeVerifier::new(attempt.verifier()));
        let request = discovered.client.authorize_url(CoreAuthenticationFlow::AuthorizationCode, || state, || nonce);
        let (url, ..) = request.add_scopes(self.scopes(&discovered.metadata)).set_pkce_challenge(challenge).url();
        Ok(url.into())
    }

    /// Who the provider says has signed in, for the code that it gave the browser.
    pub(super) async fn identify(&self, attempt: &Attempt, code: String) -> Result<Person> {
        let discovered = self.discovered().await?;
        let tokens = self.redeem(&discovered, attempt, code).await?;
        let id_token = tokens.id_token().ok_or_else(|| self.unusable("it sent no ID token"))?;
        // Fetched for each sign-in, so that a new key works at once, and a withdrawn one no longer does.
        let keys = CoreJsonWebKeySet::fetch_async(discovered.metadata.jwks_uri(), &discovered.transport).await;
        let keys = keys.map_err(|error| self.unusable(&format!("its keys are not there: {}", root_cause(&error))))?;
        let (subject, mut claims) = self.verify(&discovered, id_token, keys, attempt).map_err(refused)?;

        let (name_claim, groups_claim) = (self.settings.name_claim.as_deref(), &self.settings.groups_claim);
        if !claims.are_enough(name_claim, groups_claim) && discovered.metadata.userinfo_endpoint().is_some() {
            claims.add(self.user_info(&discovered, &tokens, subject).await?);
        }
        claims.person(name_claim, groups_claim)
    }

    async fn discovered(&self) -> Result<Arc<Discovered>> {
        let mut last = self.last_discovery.lock().await;
        if let Some((_, discovery)) = last.as_ref().filter(|(time, _)| time.elapsed() < DISCOVERY_PAUSE) {
            return discovery.clone().map_err(Error::Unavailable);
        }
        let discovery = self.discover().await.map(Arc::new).map_err(|cause| self.problem(&cause));
        if let Err(problem) = &discovery {
            log::warn!("{problem}");
        }
        *last = Some((Instant::now(), discovery.clone()));
        discovery.map_err(Error::Unavailable)
    }

    async fn discover(&self) -> Result<Discovered, String> {
        let OidcSettings { issuer, client_id, client_secret, console_url, .. } = &self.settings;
        let transport = Transport::new(&self.settings)?;
        let metadata = CoreProviderMetadata::discover_async(issuer.clone(), &transport).await;
        let metadata = metadata.map_err(|error| match error {
            DiscoveryError::Request(problem) => problem.to_string(),
            other => format!("{}; check oidc-issuer", root_cause(&other)),
        })?;
        if !is_private(metadata.authorization_endpoint().url()) {
            return Err(format!("it names {}, which is not HTTPS", metadata.authorization_endpoint().as_str()));
        }

        let methods = metadata.token_endpoint_auth_methods_supported();
        let takes_basic = methods.is_none_or(|methods| methods.contains(&CoreClientAuthMethod::ClientSecretBasic));
        let (id, secret) = (ClientId::new(client_id.clone()), ClientSecret::new(client_secret.expose().into()));
        let way_back = RedirectUrl::new(format!("{console_url}{RETURN_PAGE}")).map_err(|error| error.to_string())?;
        let client = CoreClient::from_provider_metadata(metadata.clone(), id, Some(secret))
            .set_redirect_uri(way_back)
            .set_auth_type(if takes_basic { AuthType::BasicAuth } else { AuthType::RequestBody });
        Ok(Discovered { metadata, client, transport })
    }

    /// Some providers send groups only for the scope `groups`, and others refuse a scope that they do not know.
    fn scopes(&self, metadata: &CoreProviderMetadata) -> Vec<Scope> {
        if let Some(scopes) = &self.settings.scopes {
            return scopes.iter().cloned().map(Scope::new).collect();
        }
        let groups = metadata.scopes_supported().into_iter().flatten().find(|scope| scope.as_str() == "groups");
        ["profile", "email"].map(|scope| Scope::new(scope.into())).into_iter().chain(groups.cloned()).collect()
    }

    async fn redeem(&self, discovered: &Discovered, attempt: &Attempt, code: String) -> Result<CoreTokenResponse> {
        let request = discovered.client.exchange_code(AuthorizationCode::new(code));
        let request = request.map_err(|_| self.unusable("it has no token endpoint"))?;
        let request = request.set_pkce_verifier(PkceCodeVerifier::new(attempt.verifier()));
        request.request_async(&discovered.transport).await.map_err(|error| match error {
            RequestTokenError::ServerResponse(answer) if *answer.error() == CoreErrorResponseType::InvalidGrant => {
                Error::forbidden("the provider's code has expired or been used", "sign in again")
            }
            RequestTokenError::ServerResponse(answer) => Error::forbidden(
                format!("the provider has refused this server: {}", quoted(&answer.to_string())),
                "an admin checks oidc-client-id and oidc-client-secret-file",
            ),
            // The parser's error could quote a token.
            RequestTokenError::Parse(error, _) => {
                self.unusable(&format!("its answer is not valid at {}", error.path()))
            }
            other => self.unusable(&root_cause(&other)),
        })
    }

    fn verify(
        &self,
        discovered: &Discovered,
        token: &CoreIdToken,
        keys: CoreJsonWebKeySet,
        attempt: &Attempt,
    ) -> Result<(SubjectIdentifier, Claims), ClaimsVerificationError> {
        let client_id = ClientId::new(self.settings.client_id.clone());
        // Without the client's secret it takes only a signature by one of these keys, whatever the provider offers.
        let verifier = CoreIdTokenVerifier::new_public_client(client_id.clone(), self.settings.issuer.clone(), keys)
            .set_allowed_algs(discovered.metadata.id_token_signing_alg_values_supported().clone())
            .set_other_audience_verifier_fn(|_| true);
        let verified = token.claims(&verifier, &Nonce::new(attempt.nonce()))?;
        // A token may have further audiences only if it says that it was given to us.
        if !verified.authorized_party().map_or(verified.audiences().len() == 1, |party| *party == client_id) {
            return Err(ClaimsVerificationError::InvalidAudience("it was given to another client".into()));
        }
        let claims = all_claims(token).ok_or(ClaimsVerificationError::Other("its claims are not valid".into()))?;
        Ok((verified.subject().clone(), claims))
    }

    async fn user_info(
        &self,
        discovered: &Discovered,
        tokens: &CoreTokenResponse,
        subject: SubjectIdentifier,
    ) -> Result<Claims> {
        let failed = |cause: String| self.unusable(&format!("it does not say more about the person: {cause}"));
        let request = discovered.client.user_info(tokens.access_token().clone(), Some(subject));
        let request = request.map_err(|error| failed(error.to_string()))?;
        let answer: UserInfoClaims<Claims, CoreGenderClaim> =
            request.request_async(&discovered.transport).await.map_err(|error| failed(root_cause(&error)))?;
        serde_json::to_value(answer).and_then(serde_json::from_value).map_err(|error| failed(error.to_string()))
    }

    fn problem(&self, cause: &str) -> Problem {
        Problem::new(format!("the provider {} cannot be used: {}", self.settings.issuer.as_str(), quoted(cause)))
            .next("try again later, or use a token")
    }

    fn unusable(&self, cause: &str) -> Error {
        Error::Unavailable(self.problem(cause))
    }
}

/// The library keeps only the standard claims, and the settings may name any.
fn all_claims(token: &CoreIdToken) -> Option<Claims> {
    let text = token.to_string();
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(text.split('.').nth(1)?).ok()?).ok()
}

fn refused(error: ClaimsVerificationError) -> Error {
    let (what, next_step) = match error {
        ClaimsVerificationError::Expired(_) => ("has expired", "an admin checks its clock and this server's"),
        ClaimsVerificationError::InvalidNonce(_) => ("is from another sign-in", "sign in again"),
        ClaimsVerificationError::InvalidIssuer(_) => ("is from another issuer", "an admin checks oidc-issuer"),
        ClaimsVerificationError::InvalidAudience(_) => ("is for another client", "an admin checks oidc-client-id"),
        ClaimsVerificationError::SignatureVerification(_) => {
            ("is not signed by one of its keys", "an admin has it sign with a published key, as with RS256")
        }
        _ => ("is not valid", "see the provider's log"),
    };
    log::warn!("an ID token was refused: {}", quoted(&root_cause(&error)));
    Error::forbidden(format!("the provider's ID token {what}"), next_step)
}

/// Someone else's text, as part of one line.
pub(crate) fn quoted(text: &str) -> String {
    printable(&abridge(text, QUOTED_LENGTH)).replace(['\n', '\t'], " ")
}
