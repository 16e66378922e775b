//! People, who sign in through an OpenID Connect provider and get the role of their groups.
//!
//! The provider's tokens never leave this module. A browser or `fleetd login` gets a secret of fleetd's own, so no
//! later request needs the provider.

mod attempt;
mod claims;
mod groups;
mod provider;
mod settings;
mod sign_ins;
mod transport;

use std::collections::BTreeSet;
use std::sync::Arc;

use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::secret::Secret;
use fleetd_shared::text::{did_you_mean, json_name};
use fleetd_store::Store;
use jiff::Timestamp;

pub(crate) use self::attempt::{Attempt, Purpose};
use self::claims::Person;
use self::groups::Grant;
pub(crate) use self::provider::{Provider, RETURN_PAGE, quoted};
pub use self::settings::OidcSettings;
pub(crate) use self::settings::{OIDC_SETTINGS, OidcFlags};
pub(crate) use self::sign_ins::SignIn;
use self::sign_ins::{Kind, SignIns};
use crate::api::words::ago;
use crate::api::{
    Action, Caller, PERSON_MARK, Role, SIGN_IN_PREFIX, SignInInfo, SignInPlace, SignInRequest, SignedIn, code_prefix,
};
use crate::audit::Audit;
use crate::error::{Error, Result};

const LOG_IN_AGAIN: &str = "run `fleetd login` again";

pub(crate) struct People {
    provider: Option<Provider>,
    sign_ins: SignIns,
    audit: Arc<Audit>,
}

impl People {
    pub async fn load(store: &Store, settings: Option<OidcSettings>, audit: Arc<Audit>) -> Result<Self> {
        Ok(Self { provider: settings.map(Provider::new), sign_ins: SignIns::load(store).await?, audit })
    }

    pub fn provider(&self) -> Result<&Provider> {
        let missing = || Error::not_found("this server has no provider to sign in through", "use a token");
        self.provider.as_ref().ok_or_else(missing)
    }

    pub async fn check_provider(self: Arc<Self>) {
        if let Some(provider) = &self.provider {
            provider.check().await;
        }
    }

    /// For a browser that is back from the provider. The secret is its cookie, or the code for `fleetd login`.
    pub async fn finish(&self, attempt: &Attempt, code: String, via: String) -> Result<SignedIn> {
        let provider = self.provider()?;
        let mut person = provider.identify(attempt, code).await?;
        if person.groups.len() > limits::PERSON_GROUPS {
            person.groups.retain(|group| provider.settings.groups.has(group));
        }
        let grant = self.grant(&person).inspect_err(|refusal| log::warn!("a sign-in was refused: {refusal}"))?;
        let kind = match attempt.purpose {
            Purpose::Cli { challenge, .. } => Kind::Code(challenge),
            Purpose::Console(_) if grant.role.includes(Role::Viewer) => Kind::Cookie,
            Purpose::Console(_) => {
                let cause = format!("{} has the role {}, which has no console", person.name, json_name(grant.role));
                return Err(Error::forbidden(cause, "use `fleetd login`"));
            }
        };
        self.sign_ins.use_up(attempt, &person).await?;
        self.sign_in(person, kind, via).await
    }

    /// For `fleetd login`, with the code that the browser was given.
    pub async fn exchange(&self, SignInRequest { code, verifier }: SignInRequest, via: String) -> Result<SignedIn> {
        let waiting = self.sign_ins.take(&code.digest(), Kind::Code(verifier.digest())).await?;
        let Some(waiting) = waiting.filter(|waiting| Timestamp::now() < waiting.expires) else {
            return Err(Error::unauthorized("that code has expired, was used, or is for another login", LOG_IN_AGAIN));
        };
        self.sign_in(waiting.person, Kind::Bearer, via).await
    }

    async fn sign_in(&self, person: Person, kind: Kind, via: String) -> Result<SignedIn> {
        let (settings, created) = (&self.provider()?.settings, Timestamp::now());
        let (prefix, life) = match kind {
            Kind::Code(_) => (code_prefix(&settings.console_url), limits::SIGN_IN_TIME),
            Kind::Cookie | Kind::Bearer => (SIGN_IN_PREFIX.into(), settings.sign_in_life),
        };
        let sign_in = SignIn { person, kind, via: via.clone(), created, expires: created + life };
        let caller = self.caller(&sign_in, via)?;
        let secret = self.sign_ins.add(&prefix, sign_in).await?;
        if let Some(place) = place_of(kind) {
            let limit = caller.scope.as_ref().map_or(String::new(), |scope| format!(" of {scope}"));
            let detail = format!("as {}{limit}, through {}", json_name(caller.role), settings.issuer.as_str());
            self.audit.record(&caller, Action::SignIn, in_words(place), detail).await;
        }
        Ok(SignedIn { secret, caller })
    }

    /// Whoever has this secret, which works only in the place that it was made for.
    pub fn holder(&self, secret: &Secret, place: SignInPlace, via: String) -> Result<Caller> {
        let known = self.sign_ins.get(&secret.digest()).filter(|sign_in| place_of(sign_in.kind) == Some(place));
        let sign_in =
            known.ok_or_else(|| Error::unauthorized("your sign-in has expired or was ended", LOG_IN_AGAIN))?;
        if sign_in.expires <= Timestamp::now() {
            return Err(Error::unauthorized(format!("your sign-in expired {}", ago(sign_in.expires)), LOG_IN_AGAIN));
        }
        self.caller(&sign_in, via)
    }

    fn caller(&self, sign_in: &SignIn, via: String) -> Result<Caller> {
        let Grant { role, scope } = self.grant(&sign_in.person)?;
        Ok(Caller { scope, expires: Some(sign_in.expires), ..Caller::new(sign_in.person.name.clone(), role, via) })
    }

    fn grant(&self, Person { name, issuer, groups, .. }: &Person) -> Result<Grant> {
        let settings = self.provider.as_ref().map(|provider| &provider.settings);
        let Some(settings) = settings.filter(|settings| settings.issuer.as_str() == issuer) else {
            return Err(Error::unauthorized(format!("this server no longer trusts {issuer}"), LOG_IN_AGAIN));
        };
        if groups.is_empty() {
            return Err(Error::forbidden(
                format!("the provider names no group for {name} in the claim `{}`", settings.groups_claim),
                "ask an admin to put you in one, or to check oidc-groups-claim and oidc-scopes",
            ));
        }
        settings.groups.grant(groups).ok_or_else(|| {
            let listed = quoted(&Vec::from_iter(groups.iter().map(String::as_str)).join(", "));
            Error::forbidden(
                format!("none of the groups of {name} has a role here ({listed})"),
                "ask an admin to put you in one that oidc-groups lists",
            )
        })
    }

    /// Whoever has a secret may end its sign-in, even without a role. One that has ended already is no error.
    pub async fn sign_out(&self, secret: &Digest, place: SignInPlace, via: String) -> Result<()> {
        let kind = match place {
            SignInPlace::Console => Kind::Cookie,
            SignInPlace::Cli => Kind::Bearer,
        };
        if let Some(ended) = self.sign_ins.take(secret, kind).await? {
            // The log takes only the name and the way that they came.
            let caller = Caller::new(ended.person.name, Role::Discovery, via);
            self.audit.record(&caller, Action::SignIn, in_words(place), "signed out").await;
        }
        Ok(())
    }

    /// The oldest first.
    pub fn list(&self) -> Vec<SignInInfo> {
        let mut all = Vec::from_iter(self.sign_ins.all().iter().filter_map(|(digest, it)| self.info(digest, it)));
        all.sort_by_key(|info| info.created);
        all
    }

    fn info(&self, digest: &Digest, sign_in: &SignIn) -> Option<SignInInfo> {
        let grant = self.grant(&sign_in.person).ok();
        Some(SignInInfo {
            id: id_of(digest),
            name: sign_in.person.name.clone(),
            role: grant.as_ref().map(|grant| grant.role),
            scope: grant.and_then(|grant| grant.scope),
            place: place_of(sign_in.kind)?,
            via: sign_in.via.clone(),
            created: sign_in.created,
            expires: sign_in.expires,
        })
    }

    /// Ends one sign-in by its id, or all of a person's by their name, with the codes that they have yet to exchange.
    pub async fn end(&self, which: &str, caller: &Caller) -> Result<Vec<SignInInfo>> {
        let mut chosen = self.sign_ins.all();
        if chosen.iter().any(|(digest, _)| id_of(digest) == which) {
            chosen.retain(|(digest, _)| id_of(digest) == which);
        } else {
            let person = self.find_person(which)?;
            chosen.retain(|(_, sign_in)| sign_in.person.id == person);
        }
        let mut ended = Vec::new();
        for (digest, sign_in) in chosen {
            self.sign_ins.take(&digest, sign_in.kind).await?;
            let Some(info) = self.info(&digest, &sign_in) else { continue };
            let detail = format!("ended their sign-in to {}", in_words(info.place));
            self.audit.record(caller, Action::SignIn, &info.name, detail).await;
            ended.push(info);
        }
        Ok(ended)
    }

    /// The part of a name before its mark is enough, if only one person has it.
    fn find_person(&self, name: &str) -> Result<Digest> {
        let all = self.sign_ins.all();
        let people: BTreeSet<(&str, Digest)> = all.iter().map(|(_, it)| (&*it.person.name, it.person.id)).collect();
        let is_meant = |full: &str| full == name || full.split(PERSON_MARK).next() == Some(name);
        match Vec::from_iter(people.iter().filter(|(full, _)| is_meant(full)))[..] {
            [(_, id)] => Ok(*id),
            [] => Err(Error::not_found(
                format!("there is no sign-in of `{}`", quoted(name)),
                did_you_mean(name, people.iter().map(|(full, _)| full)),
            )),
            ref several => {
                let names = Vec::from_iter(several.iter().map(|(full, _)| *full)).join(", ");
                Err(Error::conflict(format!("several people are called {name}"), format!("name one of {names}")))
            }
        }
    }
}

fn id_of(digest: &Digest) -> String {
    format!("{digest:.12}")
}

/// A code is not yet a sign-in.
fn place_of(kind: Kind) -> Option<SignInPlace> {
    match kind {
        Kind::Cookie => Some(SignInPlace::Console),
        Kind::Bearer => Some(SignInPlace::Cli),
        Kind::Code(_) => None,
    }
}

fn in_words(place: SignInPlace) -> &'static str {
    match place {
        SignInPlace::Console => "the console",
        SignInPlace::Cli => "the command line",
    }
}
