//! Which machines a top file's entry or a command means. One matcher serves both.

mod index;

use std::collections::BTreeMap;
use std::net::IpAddr;

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::limits;
use fleetd_shared::pattern::{Flags, Pattern as Regex};
use fleetd_shared::text::{did_you_mean, glob_matches};
use ipnet::IpNet;

pub(crate) use self::index::TargetIndex;
use crate::Data;

/// Compound targets by name, for `N@name`.
pub type Nodegroups = BTreeMap<String, String>;

/// Each kind of target, with its letter in a compound one.
const KINDS: &[(&str, &str)] = &[
    ("glob", ""),
    ("list", "L"),
    ("pcre", "E"),
    ("grain", "G"),
    ("grain_pcre", "P"),
    ("pillar", "I"),
    ("pillar_pcre", "J"),
    ("ipcidr", "S"),
    ("nodegroup", "N"),
    ("tag", "T"),
    ("service", "C"),
    ("compound", ""),
];
/// Nodegroups that name each other twice over would otherwise grow without end.
const MOST_TERMS: usize = 10_000;
/// Stands for a machine's services among the grains that decide a target.
const SERVICES: &str = "C@";

/// What a target can ask about a machine.
pub trait Candidate {
    fn id(&self) -> &str;

    fn grain(&self, name: &str) -> Option<Data>;

    fn pillar(&self, name: &str) -> Option<Data>;

    /// The names of its services in the catalog. A compile knows of none.
    fn services(&self) -> Vec<String> {
        Vec::new()
    }
}

/// An expression that selects machines.
#[derive(Debug, Clone)]
pub enum Target {
    Id(Pattern),
    List(Vec<String>),
    Tag(String),
    /// A glob for a service's name, in lower case.
    Service(String),
    Network(IpNet),
    /// Like `os_family:Debian`, split at its first colon.
    Grain(Lookup),
    Pillar(Lookup),
    Not(Box<Target>),
    All(Vec<Target>),
    Any(Vec<Target>),
}

/// What a machine's id must match.
#[derive(Debug, Clone)]
pub enum Pattern {
    Glob(String),
    Regex(Regex),
}

/// A term like `os_family:Debian`, split at its first colon.
#[derive(Debug, Clone)]
pub struct Lookup {
    name: String,
    rest: String,
    is_regex: bool,
}

impl Pattern {
    /// As with Python's `re.match`, it must match at the start and need not reach the end.
    fn regex(text: &str) -> Result<Self, Problem> {
        Regex::new(text, Flags::default()).map(Self::Regex)
    }

    fn matches(&self, text: &str) -> bool {
        match self {
            Self::Glob(glob) => glob_matches(glob, text),
            Self::Regex(regex) => matches!(regex.at_start(text), Ok(Some(_))),
        }
    }
}

impl Target {
    /// Reads a compound target, of which a plain glob is the simplest.
    pub fn parse(text: &str, nodegroups: &Nodegroups) -> Result<Self, Problem> {
        Self::of_kind("compound", text, nodegroups)
    }

    /// Reads a target whose kind a top file's `match:` gives.
    pub fn of_kind(kind: &str, text: &str, nodegroups: &Nodegroups) -> Result<Self, Problem> {
        Parser { nodegroups, terms: 0 }.term(kind, text.trim(), 0)
    }

    /// Reads a target of a top file or a template. States register services, so services cannot decide on states.
    pub(crate) fn for_compile(kind: &str, text: &str, nodegroups: &Nodegroups) -> Result<Self, Problem> {
        let target = Self::of_kind(kind, text, nodegroups)?;
        if target.grains().contains(&SERVICES) {
            return Err(Problem::new(
                "states and pillar cannot be chosen by a service, since states register services",
            )
            .next("give the machines a tag, and use T@tag"));
        }
        Ok(target)
    }

    pub fn matches(&self, machine: &dyn Candidate) -> bool {
        match self {
            Self::Id(pattern) => pattern.matches(machine.id()),
            Self::List(ids) => ids.iter().any(|id| id == machine.id()),
            Self::Tag(tag) => {
                machine.grain("fleetd").is_some_and(|fleetd| holds(&fleetd, &format!("tags:{tag}"), false))
            }
            Self::Service(glob) => machine.services().iter().any(|name| glob_matches(glob, &name.to_lowercase())),
            Self::Network(network) => {
                let is_inside = |ip: &Data| ip.to_string().parse::<IpAddr>().is_ok_and(|ip| network.contains(&ip));
                matches!(machine.grain(self.grains()[0]), Some(Data::List(ips)) if ips.iter().any(is_inside))
            }
            Self::Grain(lookup) => {
                machine.grain(&lookup.name).is_some_and(|data| holds(&data, &lookup.rest, lookup.is_regex))
            }
            Self::Pillar(lookup) => {
                machine.pillar(&lookup.name).is_some_and(|data| holds(&data, &lookup.rest, lookup.is_regex))
            }
            Self::Not(target) => !target.matches(machine),
            Self::All(targets) => targets.iter().all(|target| target.matches(machine)),
            Self::Any(targets) => targets.iter().any(|target| target.matches(machine)),
        }
    }

    /// The grains that decide this target. Pillar may follow from any of them, and counts as `*`. A service is a
    /// machine's own claim too, and counts as `C@`.
    pub fn grains(&self) -> Vec<&str> {
        match self {
            Self::Id(_) | Self::List(_) | Self::Tag(_) => Vec::new(),
            Self::Network(network) => vec![if network.addr().is_ipv4() { "ipv4" } else { "ipv6" }],
            Self::Grain(lookup) => vec![&lookup.name],
            Self::Pillar(_) => vec!["*"],
            Self::Service(_) => vec![SERVICES],
            Self::Not(target) => target.grains(),
            Self::All(targets) | Self::Any(targets) => targets.iter().flat_map(Self::grains).collect(),
        }
    }
}

struct Parser<'a> {
    nodegroups: &'a Nodegroups,
    terms: usize,
}

type Words<'a> = std::iter::Peekable<std::vec::IntoIter<&'a str>>;

impl Parser<'_> {
    fn term(&mut self, kind: &str, text: &str, depth: usize) -> Result<Target, Problem> {
        self.terms += 1;
        if self.terms > MOST_TERMS {
            return Err(too_involved());
        }
        let lookup = |is_regex| match text.split_once(':') {
            Some((name, rest)) => Ok(Lookup { name: name.into(), rest: rest.into(), is_regex }),
            None => Err(Problem::new(format!("`{text}` has no value to match")).next("write it like os_family:Debian")),
        };
        Ok(match kind {
            _ if text.is_empty() => return Err(Problem::new("the target is empty").next("use '*' for every machine")),
            "glob" => Target::Id(Pattern::Glob(text.into())),
            "pcre" => Target::Id(Pattern::regex(text)?),
            "list" => Target::List(text.split(',').map(|id| id.trim().into()).collect()),
            "tag" => Target::Tag(text.to_lowercase()),
            "service" => Target::Service(text.to_lowercase()),
            "grain" | "grain_pcre" => Target::Grain(lookup(kind != "grain")?),
            "pillar" | "pillar_pcre" => Target::Pillar(lookup(kind != "pillar")?),
            "ipcidr" => {
                let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
                Target::Network(network.map_err(|_| {
                    Problem::new(format!("`{text}` is not a network")).next("write it like 192.0.2.0/24")
                })?)
            }
            "nodegroup" => match self.nodegroups.get(text) {
                Some(definition) => self.term("compound", definition, depth + 1)?,
                None => {
                    return Err(Problem::new(format!("fleet.yaml has no nodegroup `{text}`"))
                        .next(did_you_mean(text, self.nodegroups.keys())));
                }
            },
            "compound" => {
                let mut words = words(text).into_iter().peekable();
                let target = self.any(&mut words, depth)?;
                words.next().map_or(Ok(target), |word| {
                    Err(Problem::new(format!("`{word}` is out of place in the target"))
                        .next("join terms with `and` or `or`"))
                })?
            }
            _ => {
                return Err(Problem::new(format!("`{kind}` is not a kind of target"))
                    .next(did_you_mean(kind, KINDS.iter().map(|(name, _)| name))));
            }
        })
    }

    fn any(&mut self, words: &mut Words<'_>, depth: usize) -> Result<Target, Problem> {
        let mut choices = Vec::new();
        loop {
            let mut needed = vec![self.factor(words, depth)?];
            // `a not b` is `a and not b`.
            while words.next_if_eq(&"and").is_some() || words.peek() == Some(&"not") {
                needed.push(self.factor(words, depth)?);
            }
            choices.push(Target::All(needed));
            if words.next_if_eq(&"or").is_none() {
                return Ok(Target::Any(choices));
            }
        }
    }

    fn factor(&mut self, words: &mut Words<'_>, depth: usize) -> Result<Target, Problem> {
        match words.next() {
            _ if depth > limits::DEPTH => Err(too_involved()),
            None | Some("and" | "or" | ")") => {
                Err(Problem::new("the target lacks a term").next("put one on each side of `and` and `or`"))
            }
            Some("not") => Ok(Target::Not(Box::new(self.factor(words, depth + 1)?))),
            Some("(") => {
                let inner = self.any(words, depth + 1)?;
                words
                    .next_if_eq(&")")
                    .map(|_| inner)
                    .ok_or_else(|| Problem::new("a bracket in the target is not closed").next("add `)`"))
            }
            Some(word) => match word.split_once('@') {
                None => self.term("glob", word, depth),
                Some((letter, text)) => match KINDS.iter().find(|(_, known)| *known == letter && !letter.is_empty()) {
                    Some((kind, _)) => self.term(kind, text, depth),
                    None => Err(Problem::new(format!("`{letter}@` is not a kind of target"))
                        .next("use one of L, E, G, P, I, J, S, N, T and C")),
                },
            },
        }
    }
}

fn too_involved() -> Problem {
    Problem::new("the target is past the limit of nesting").next("look for nodegroups that name each other")
}

/// Brackets need no spaces around them. Those that a regular expression opens stay part of it.
fn words(text: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for word in text.split_whitespace() {
        let inner = word.trim_start_matches('(');
        let unmatched = inner.matches(')').count().saturating_sub(inner.matches('(').count());
        let closing = unmatched.min(inner.len() - inner.trim_end_matches(')').len());
        words.extend(std::iter::repeat_n("(", word.len() - inner.len()));
        words.extend(Some(&inner[..inner.len() - closing]).filter(|word| !word.is_empty()));
        words.extend(std::iter::repeat_n(")", closing));
    }
    words
}

/// Whether `data` matches an expression that is a pattern, or keys and then a pattern. A pattern ignores case.
fn holds(data: &Data, expression: &str, is_regex: bool) -> bool {
    let fits = |value: &Data| {
        let pattern = expression.to_lowercase();
        let pattern = if is_regex { Pattern::regex(&pattern).ok() } else { Some(Pattern::Glob(pattern)) };
        pattern.is_some_and(|pattern| pattern.matches(&value.to_string().to_lowercase()))
    };
    let below = |(key, rest)| match (key, data) {
        ("*", Data::Map(map)) => map.values().any(|value| holds(value, rest, is_regex)),
        _ => data.get(key).is_some_and(|value| holds(value, rest, is_regex)),
    };
    match data {
        Data::Map(map) => map.keys().any(fits) || expression.split_once(':').is_some_and(below),
        Data::List(items) => items.iter().any(|item| holds(item, expression, is_regex)),
        scalar => fits(scalar),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    struct Machine(&'static str);

    impl Candidate for Machine {
        fn id(&self) -> &str {
            self.0
        }

        fn grain(&self, name: &str) -> Option<Data> {
            json!({"os": "Debian", "ipv4": ["192.0.2.9"], "roles": ["web"], "fleetd": {"tags": [self.0]}})
                .get(name)
                .map(Data::from)
        }

        fn pillar(&self, name: &str) -> Option<Data> {
            json!({"app": {"db": {"host": "a:b"}}}).get(name).map(Data::from)
        }

        fn services(&self) -> Vec<String> {
            vec![format!("App-{}", self.0)]
        }
    }

    #[test]
    fn a_compile_refuses_a_service_even_through_a_nodegroup() {
        let groups = [("web".into(), "not C@nginx".into())].into();
        assert!(Target::for_compile("compound", "N@web", &groups).unwrap_err().cause.contains("by a service"));
        assert!(Target::for_compile("compound", "T@web", &groups).is_ok());
    }

    fn matching(text: &str) -> Result<Vec<&'static str>, String> {
        let groups = [("low", "L@s1,s2"), ("all", "N@low"), ("loop", "N@loop or N@loop")]
            .map(|(name, text)| (name.into(), text.into()));
        let target = Target::parse(text, &groups.into())?;
        let matched: Vec<&str> = ["s1", "s2", "s3"].into_iter().filter(|id| target.matches(&Machine(id))).collect();
        let index = TargetIndex::new([&target].into_iter());
        assert!(matched.iter().all(|id| index.candidates(&Machine(id)) == [0]), "the index has missed {text}");
        Ok(matched)
    }

    #[test]
    fn every_kind_matches_and_combines() {
        for (text, expected) in [
            ("N@all and not s2", "s1"),
            ("(s1 or s2) and (not T@s1)", "s2"),
            ("s1 or s2 and s3", "s1"),
            ("s* not L@s1,s3", "s2"),
            ("(E@s(1|3))", "s1 s3"),
            ("E@1", ""),
            ("C@app-* and G@os:Debian and not C@APP-s2 or C@app", "s1 s3"),
            ("G@os:DEBIAN and G@roles:web and not s1", "s2 s3"),
            ("T@S1 or G@fleetd:tags:s2 or G@roles:db", "s1 s2"),
            ("G@os:deb* and G@roles:web and P@os:(red|deb) and s3", "s3"),
            ("I@app:db:host:a:b and I@app:d* and I@app:*:host:a* and J@app:db:host:a.b and s1", "s1"),
            ("S@192.0.2.0/24 and not S@192.0.2.1 and not S@::/0 and s2", "s2"),
        ] {
            assert_eq!(matching(text).unwrap().join(" "), expected, "{text}");
        }
        for text in ["", "s1 and", "(s1", "s1 s2", "X@a", "G@os", "N@nope", "N@loop", "E@(", "S@x", &"(".repeat(10_000)]
        {
            assert!(matching(text).is_err(), "{text}");
        }
    }

    #[test]
    fn fuzzing_targets() {
        let samples =
            ["( G@os:Deb* or I@app:db:host:a:b ) and not N@all", "E@^s\\d or P@os:(a|b) or S@192.0.2.0/24", "s[1-2]"];
        fleetd_fuzz::texts(&samples, |text| matching(text).is_ok());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_opposite_of_any_target_matches_the_rest(text in r"(s[12*?\[]|[LEGINS]@[a-z:,.*é]{1,4}|and|or|not|[()])( (s[12*]|T@s3|and|or|not|[()])){0,4}") {
            if let Ok(matched) = matching(&text) {
                prop_assert_eq!(matched.len() + matching(&format!("not ( {text} )")).unwrap().len(), 3);
            }
        }
    }
}
