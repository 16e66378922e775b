//! From the claims that the provider has vouched for to a person with a name and groups.

use std::collections::BTreeSet;

use fleetd_shared::digest::Digest;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::api::PERSON_MARK;
use crate::error::{Error, Result};

const NAME_LENGTH: usize = 64;
const USUAL_NAME_CLAIMS: [&str; 2] = ["preferred_username", "email"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Person {
    /// The digest of the issuer and the subject, which are all that a provider promises to keep unique.
    pub id: Digest,
    /// Like `ada#3f9a1c02`. People can often choose the first part, so the second is the start of `id`.
    pub name: String,
    pub issuer: String,
    pub groups: BTreeSet<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Claims {
    #[serde(flatten)]
    all: Map<String, Value>,
}

impl openidconnect::AdditionalClaims for Claims {}

impl Claims {
    /// What is there already stays.
    pub fn add(&mut self, more: Self) {
        for (name, value) in more.all {
            self.all.entry(name).or_insert(value);
        }
    }

    pub fn are_enough(&self, name_claim: Option<&str>, groups_claim: &str) -> bool {
        self.name(name_claim).is_some() && self.find(groups_claim).is_some()
    }

    pub fn person(&self, name_claim: Option<&str>, groups_claim: &str) -> Result<Person> {
        let [issuer, subject] = ["iss", "sub"].map(|claim| self.text(claim).unwrap_or_default());
        if subject.is_empty() {
            return Err(Error::forbidden("the provider's ID token names nobody", "see the provider's log"));
        }
        let name = match (self.name(name_claim), name_claim) {
            (Some(name), _) => name,
            (None, None) => subject,
            (None, Some(claim)) => {
                return Err(Error::forbidden(
                    format!("the provider gave no name for you in `{claim}`, or has not verified it"),
                    "an admin checks oidc-name-claim and oidc-scopes",
                ));
            }
        };
        let groups = match self.find(groups_claim) {
            Some(Value::Array(groups)) => groups.iter().filter_map(Value::as_str).map(String::from).collect(),
            Some(Value::String(group)) => [group.clone()].into(),
            _ => BTreeSet::new(),
        };
        let id = Digest::of(format!("{issuer}\n{subject}"));
        Ok(Person { id, name: format!("{}{PERSON_MARK}{id:.8}", plain(name)), issuer: issuer.into(), groups })
    }

    fn name(&self, claim: Option<&str>) -> Option<&str> {
        let is_unverified = self.find("email_verified").is_some_and(|it| *it == false || *it == "false");
        let usable = |claim: &str| self.text(claim).filter(|_| claim != "email" || !is_unverified);
        match claim {
            Some(claim) => usable(claim),
            None => USUAL_NAME_CLAIMS.into_iter().find_map(usable),
        }
    }

    fn text(&self, claim: &str) -> Option<&str> {
        self.find(claim)?.as_str().filter(|text| !text.trim().is_empty())
    }

    /// A claim of exactly this name comes first, because some are named by a URL. Otherwise dots lead into objects.
    fn find(&self, claim: &str) -> Option<&Value> {
        if let Some(value) = self.all.get(claim) {
            return Some(value);
        }
        let (first, rest) = claim.split_once('.')?;
        rest.split('.').try_fold(self.all.get(first)?, |value, key| value.get(key))
    }
}

/// A name goes into logs, messages and tables, where it must stay one word and hold no mark of its own.
fn plain(name: &str) -> String {
    let keep = |c: char| if c.is_alphanumeric() || "-_.@+".contains(c) { c } else { '_' };
    name.trim().chars().take(NAME_LENGTH).map(keep).collect()
}

#[cfg(test)]
mod tests {
    use fleetd_shared::names::is_name;
    use serde_json::json;

    use super::*;

    fn claims(mut all: Value, subject: &str) -> Claims {
        (all["iss"], all["sub"]) = ("https://id.example".into(), subject.into());
        serde_json::from_value(all).unwrap()
    }

    #[test]
    fn a_name_is_never_a_tokens_or_another_persons() {
        let name = |all, subject| claims(all, subject).person(None, "groups").unwrap().name;
        let ada = name(json!({"preferred_username": "ada"}), "1");
        assert!(ada.starts_with("ada#") && !is_name(&ada), "{ada}");
        assert_ne!(name(json!({"preferred_username": "ada"}), "2"), ada);
        assert!(!name(json!({"preferred_username": ada}), "2").contains(&ada));
        assert!(name(json!({"preferred_username": "Zoë (socket):\n\u{202e}"}), "2").starts_with("Zoë__socket____#"));
        assert!(name(json!({"email": "ada@a.example"}), "2").starts_with("ada@a.example#"));
        assert!(name(json!({"email": "ada@a.example", "email_verified": false}), "2").starts_with("2#"));
        assert!(claims(json!({}), "2").person(Some("upn"), "groups").is_err());
    }

    #[test]
    fn groups_are_found_where_providers_put_them() {
        let all = json!({"groups": ["a", 1], "role": "b", "realm": {"roles": ["c"]}, "https://a.example/g": ["d"]});
        let groups = |claim| String::from_iter(claims(all.clone(), "1").person(None, claim).unwrap().groups);
        let found = ["groups", "role", "realm.roles", "https://a.example/g", "other"].map(groups);
        assert_eq!(found, ["a", "b", "c", "d", ""]);
    }
}
