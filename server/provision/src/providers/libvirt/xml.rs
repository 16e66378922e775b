//! Reads libvirt's XML, and edits it in place, so that whatever fleetd does not know stays as it is.

use std::fmt::Display;
use std::ops::Range;

use fleetd_shared::units::Size;
use roxmltree::{Document, Node};

use crate::providers::ProviderError::Failed;
use crate::providers::Result;

pub(super) fn parse(text: &str) -> Result<Document<'_>> {
    Document::parse(text).map_err(|error| Failed(format!("libvirt's answer is not XML: {error}")))
}

pub(super) fn escape(text: impl Display) -> String {
    let text = text.to_string();
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('\'', "&apos;").replace('\r', "")
}

/// Like `<name>text</name>`.
pub(super) fn element(name: &str, text: impl Display) -> String {
    format!("<{name}>{}</{name}>", escape(text))
}

pub(super) trait Element<'a>: Copy {
    fn all(self, name: &'static str) -> impl Iterator<Item = Self>;
    /// Follows a path like `os/type`.
    fn at(self, path: &'static str) -> Option<Self>;
    /// The text at a path, or with `/@name` at its end, that attribute.
    fn get(self, path: &'static str) -> Option<&'a str>;
    fn size(self, path: &'static str) -> Option<Size>;
    /// As it is written.
    fn source(self) -> &'a str;
    /// Its child elements as they are written, but for those of these names.
    fn children_except(self, names: &[&str]) -> String;
    /// Its attributes as they are written, but for those of these names.
    fn attributes_except(self, names: &[&str]) -> String;
}

impl<'a> Element<'a> for Node<'a, 'a> {
    fn all(self, name: &'static str) -> impl Iterator<Item = Self> {
        self.children().filter(move |child| child.has_tag_name(name))
    }

    fn at(self, path: &'static str) -> Option<Self> {
        path.split_terminator('/').try_fold(self, |node, name| node.all(name).next())
    }

    fn get(self, path: &'static str) -> Option<&'a str> {
        match path.split_once('@') {
            Some((path, name)) => self.at(path)?.attribute(name),
            None => self.at(path)?.text(),
        }
    }

    /// libvirt prints memory in KiB, and volumes in bytes.
    fn size(self, path: &'static str) -> Option<Size> {
        let unit = if self.at(path)?.attribute("unit") == Some("KiB") { 1024 } else { 1 };
        self.get(path)?.parse::<u64>().ok()?.checked_mul(unit).map(Size)
    }

    fn source(self) -> &'a str {
        &self.document().input_text()[self.range()]
    }

    fn children_except(self, names: &[&str]) -> String {
        let kept = self.children().filter(|child| child.is_element() && !names.contains(&child.tag_name().name()));
        kept.map(Element::source).collect()
    }

    fn attributes_except(self, names: &[&str]) -> String {
        let kept = self.attributes().filter(|attribute| !names.contains(&attribute.name()));
        kept.map(|attribute| format!(" {}", &self.document().input_text()[attribute.range()])).collect()
    }
}

/// Changes to one document. No two may touch the same element.
#[derive(Default)]
pub(super) struct Edits(Vec<(Range<usize>, String)>);

impl Edits {
    pub fn replace(&mut self, place: Range<usize>, text: impl Into<String>) {
        self.0.push((place, text.into()));
    }

    /// For a parent that has children.
    pub fn append(&mut self, parent: Node<'_, '_>, text: impl Into<String>) {
        let end = parent.last_child().map_or(parent.range().end, |child| child.range().end);
        self.replace(end..end, text);
    }

    /// Replaces the child of this name, or adds one.
    pub fn put<'a>(&mut self, parent: Node<'a, 'a>, name: &'static str, text: String) {
        match parent.at(name) {
            Some(child) => self.replace(child.range(), text),
            None => self.append(parent, text),
        }
    }

    pub fn applied_to(mut self, text: &str) -> String {
        self.0.sort_by_key(|(place, _)| (place.start, place.end));
        let mut text = text.to_owned();
        self.0.into_iter().rev().for_each(|(place, new)| text.replace_range(place, &new));
        text
    }
}
