//! No crate's top-level modules import each other in a circle. The items at the crate's root count as one more module.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::harness::write;
use crate::manual::repository;

const ROOT: &str = "(root)";

#[test]
fn the_agents_modules_form_no_circle() {
    assert_no_circle("agent/src");
}

#[test]
fn the_daemons_modules_form_no_circle() {
    assert_no_circle("server/daemon/src");
}

#[track_caller]
fn assert_no_circle(source: &str) {
    let imports = Imports::of_crate(&repository(source));
    assert!(imports.modules.len() > 1, "no modules were found in {source}");
    if let Some(circle) = imports.find_circle() {
        panic!("the modules of {source} import each other in a circle:\n{}", circle.join("\n"));
    }
}

/// Which top-level module names which. Modules under `#[cfg(test)]` are left out, since a test may wire up anything.
#[derive(Default)]
struct Imports {
    source: PathBuf,
    modules: BTreeSet<String>,
    /// For each module, the first segment of each path that it has from the crate's root, with a file that has it.
    paths: BTreeMap<String, BTreeMap<String, PathBuf>>,
}

impl Imports {
    fn of_crate(source: &Path) -> Self {
        let mut imports = Self { source: source.into(), ..Self::default() };
        imports.read_file(Path::new("lib.rs"), &[]);
        imports
    }

    fn read_file(&mut self, file: &Path, module: &[String]) {
        let text = std::fs::read_to_string(self.source.join(file)).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        self.read_tokens(text.parse().unwrap(), file, module);
    }

    fn read_tokens(&mut self, stream: TokenStream, file: &Path, module: &[String]) {
        let tokens = Vec::from_iter(stream);
        let mut rest = &tokens[..];
        let mut is_for_tests = false;
        while let [token, after @ ..] = rest {
            match (token, after) {
                (TokenTree::Ident(keyword), [TokenTree::Ident(name), body, ..]) if keyword == "mod" => {
                    if !std::mem::take(&mut is_for_tests) {
                        self.read_module(body, file, &[module, &[name.to_string()]].concat());
                    }
                    rest = &after[2..];
                    continue;
                }
                (TokenTree::Ident(_), _) if after_separator(after).is_some() => {
                    rest = self.read_path(rest, file, module);
                    continue;
                }
                (TokenTree::Group(group), _) if group.to_string().replace(' ', "") == "[cfg(test)]" => {
                    is_for_tests = true
                }
                (TokenTree::Group(group), _) => {
                    is_for_tests &= group.delimiter() != Delimiter::Brace;
                    self.read_tokens(group.stream(), file, module);
                }
                _ => is_for_tests &= token.to_string() != ";",
            }
            rest = after;
        }
    }

    /// `body` is what follows `mod name`: the module's braces, or a semicolon.
    fn read_module(&mut self, body: &TokenTree, file: &Path, module: &[String]) {
        self.modules.insert(module[0].clone());
        if let TokenTree::Group(braces) = body {
            return self.read_tokens(braces.stream(), file, module);
        }
        let folder = PathBuf::from_iter(module);
        let beside = folder.with_extension("rs");
        let own_file = if self.source.join(&beside).exists() { beside } else { folder.join("mod.rs") };
        self.read_file(&own_file, module);
    }

    /// Takes one path off the front, and notes it if it goes through the crate's root.
    fn read_path<'t>(&mut self, mut tokens: &'t [TokenTree], file: &Path, module: &[String]) -> &'t [TokenTree] {
        let mut depth = module.len();
        while let Some(next) = after_separator(&tokens[1..]) {
            match tokens[0].to_string().as_str() {
                "crate" => depth = 0,
                "super" => depth -= 1,
                "self" => {}
                _ => break,
            }
            tokens = next;
        }
        if depth == 0 {
            let from = module.first().map_or(ROOT, String::as_str);
            for name in first_segments(&tokens[0]) {
                self.paths.entry(from.into()).or_default().entry(name).or_insert_with(|| file.into());
            }
        }
        while let Some(next) = after_separator(&tokens[1..]) {
            tokens = next;
        }
        &tokens[1..]
    }

    /// The steps of a shortest circle, each like `a uses b, in a/mod.rs`.
    fn find_circle(&self) -> Option<Vec<String>> {
        self.paths.keys().filter_map(|start| self.circle_through(start)).min_by_key(Vec::len)
    }

    /// A breadth-first search.
    fn circle_through(&self, start: &str) -> Option<Vec<String>> {
        let mut queue = std::collections::VecDeque::from([(start, Vec::new())]);
        let mut seen = BTreeSet::new();
        while let Some((from, steps)) = queue.pop_front() {
            for (name, file) in self.paths.get(from).into_iter().flatten() {
                let to = if self.modules.contains(name) { name } else { ROOT };
                if to == from || !seen.insert(to) {
                    continue;
                }
                let steps = [&steps[..], &[format!("{from} uses {name}, in {}", file.display())]].concat();
                if to == start {
                    return Some(steps);
                }
                queue.push_back((to, steps));
            }
        }
        None
    }
}

/// What follows a leading `::`.
fn after_separator(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    let is_colon = |token: &TokenTree| matches!(token, TokenTree::Punct(mark) if mark.as_char() == ':');
    let is_joined =
        |token: &TokenTree| matches!(token, TokenTree::Punct(mark) if mark.spacing() == proc_macro2::Spacing::Joint);
    match tokens {
        [first, second, _, ..] if is_colon(first) && is_joined(first) && is_colon(second) => Some(&tokens[2..]),
        _ => None,
    }
}

/// `a` of `a`, and `a` and `b` of `{a::x, b}`.
fn first_segments(token: &TokenTree) -> Vec<String> {
    let TokenTree::Group(braces) = token else { return vec![token.to_string()] };
    let tokens = Vec::from_iter(braces.stream());
    let items = tokens.split(|token| token.to_string() == ",");
    items.filter_map(<[TokenTree]>::first).flat_map(first_segments).collect()
}

/// The circle in a crate where `a` uses `b`, and `b/inner.rs` has this text.
fn circle_with(inner: &str) -> Option<String> {
    let folder = tempfile::tempdir().unwrap();
    write(&folder.path().join("lib.rs"), "mod a; mod b; mod c; pub use self::a::Item; fn helper() {}");
    write(&folder.path().join("a.rs"), "use crate::b;");
    write(&folder.path().join("b/mod.rs"), "pub(crate) mod inner;");
    write(&folder.path().join("b/inner.rs"), inner);
    write(&folder.path().join("c.rs"), "");
    Imports::of_crate(folder.path()).find_circle().map(|steps| steps.join("; "))
}

#[test]
fn a_circle_is_found_however_its_path_is_written() {
    for inner in [
        "use crate::a::Item;",
        "use crate::{c::{x, y}, a};",
        "use super::super::a;",
        "fn f(item: crate::a::Item) {}",
        "mod deeper { fn f() { println!(\"{}\", super::super::super::a::X) } }",
        "#[cfg(test)] use x; mod real { use crate::a; }",
    ] {
        assert_eq!(circle_with(inner).as_deref(), Some("a uses b, in a.rs; b uses a, in b/inner.rs"), "{inner}");
    }
    assert_eq!(
        circle_with("fn f() { crate::helper() }").as_deref(),
        Some("(root) uses a, in lib.rs; a uses b, in a.rs; b uses helper, in b/inner.rs")
    );
}

#[test]
fn what_only_looks_like_an_import_makes_no_circle() {
    for inner in [
        "/// [`crate::a`]\nconst TEXT: &str = \"crate::a\"; // crate::a",
        "use super::a; use other::a::Item; use crate::c::{a, b};",
        "#[cfg(test)] mod tests { use crate::a; }",
        "pub(crate) fn f() {} pub(super) fn a() {}",
    ] {
        assert_eq!(circle_with(inner), None, "{inner}");
    }
}
