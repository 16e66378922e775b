//! The words that people type to search a list.

use fleetd_shared::names::NodeId;

/// Further words are ignored, so that a search stays cheap.
const WORDS: usize = 20;

/// One word of a search. Case does not matter.
pub(crate) struct Word {
    typed: String,
    /// In lower case.
    text: String,
    /// It was in quotes, so `"prod"` finds neither `preprod` nor `prod-01`.
    is_exact: bool,
}

impl Word {
    pub fn new(typed: &str) -> Self {
        let text = typed.trim_matches(['"', '“', '”']);
        Self { typed: text.into(), text: text.to_lowercase(), is_exact: text.len() < typed.len() }
    }

    pub fn all_in(search: &str) -> Vec<Self> {
        search.split_whitespace().map(Self::new).filter(|word| !word.text.is_empty()).take(WORDS).collect()
    }

    /// The text must be in lower case.
    pub fn is_in(&self, text: &str) -> bool {
        if !self.is_exact {
            return text.contains(&self.text);
        }
        let is_in_word = |c: char| c.is_alphanumeric() || c == '-' || c == '_';
        text.match_indices(&self.text).any(|(start, found)| {
            !text[..start].ends_with(is_in_word) && !text[start + found.len()..].starts_with(is_in_word)
        })
    }

    /// `None` if no machine could have it as its name.
    pub fn as_name(&self) -> Option<NodeId> {
        self.typed.parse().ok()
    }

    /// Whether it is the machine's whole name, with or without its domain.
    pub fn names(&self, id: &NodeId) -> bool {
        id.as_str().eq_ignore_ascii_case(&self.text) || id.host().eq_ignore_ascii_case(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_in_quotes_is_found_only_whole() {
        let texts = ["prod", "a prod, b", "prod.lab.example", "preprod", "prod-01", "preprod prod"];
        assert!(texts.iter().all(|text| Word::new("Prod").is_in(text)));
        assert_eq!(texts.map(|text| Word::new("\"Prod\"").is_in(text)), [true, true, true, false, false, true]);
        assert!(Word::all_in(" \" ").is_empty());
    }

    #[test]
    fn only_a_whole_name_names_a_machine() {
        let id = "db-01.lab.example".parse().unwrap();
        let words = ["DB-01", "\"db-01.lab.example\"", "db", "db-01.lab"];
        assert_eq!(words.map(|word| Word::new(word).names(&id)), [true, true, false, false]);
    }
}
