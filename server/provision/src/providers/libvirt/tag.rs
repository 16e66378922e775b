//! A copy of one element of libvirt's XML, such as a device, that can be changed and written again.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use roxmltree::Node;

use super::xml::escape;

/// A path is like `iotune/read_iops_sec` for an element's text, or like `driver/@cache` for an attribute.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Tag {
    name: String,
    attributes: BTreeMap<String, String>,
    children: Vec<Tag>,
    text: String,
}

impl Tag {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub fn copy_of(node: Node<'_, '_>) -> Self {
        let children: Vec<Self> = node.children().filter(Node::is_element).map(Self::copy_of).collect();
        Self {
            name: node.tag_name().name().into(),
            attributes: node.attributes().map(|it| (it.name().into(), it.value().into())).collect(),
            text: node.text().filter(|_| children.is_empty()).unwrap_or_default().into(),
            children,
        }
    }

    pub fn child(&self, name: &str) -> Option<&Self> {
        self.children.iter().find(|child| child.name == name)
    }

    pub fn get(&self, path: &str) -> Option<&str> {
        if let Some((child, rest)) = path.split_once('/') {
            return self.child(child)?.get(rest);
        }
        match path.strip_prefix('@') {
            Some(attribute) => self.attributes.get(attribute).map(String::as_str),
            None => self.child(path).map(|child| child.text.as_str()),
        }
    }

    pub fn number<T: std::str::FromStr>(&self, path: &str) -> Option<T> {
        self.get(path)?.parse().ok()
    }

    /// Adds the elements on the way that it lacks.
    pub fn set(&mut self, path: &str, value: impl Display) {
        if let Some((child, rest)) = path.split_once('/') {
            self.child_or_new(child).set(rest, value);
        } else if let Some(attribute) = path.strip_prefix('@') {
            self.attributes.insert(attribute.into(), value.to_string());
        } else {
            self.child_or_new(path).text = value.to_string();
        }
    }

    pub fn with(mut self, path: &str, value: impl Display) -> Self {
        self.set(path, value);
        self
    }

    /// Sets a value, or removes the one that is there.
    pub fn set_or_remove(&mut self, path: &str, value: Option<impl Display>) {
        match value {
            Some(value) => self.set(path, value),
            None => self.remove(path),
        }
    }

    pub fn push(&mut self, child: Self) {
        self.children.push(child);
    }

    pub fn remove(&mut self, path: &str) {
        if let Some((name, rest)) = path.split_once('/') {
            self.children.iter_mut().filter(|child| child.name == name).for_each(|child| child.remove(rest));
        } else if let Some(attribute) = path.strip_prefix('@') {
            self.attributes.remove(attribute);
        } else {
            self.children.retain(|child| child.name != path);
        }
    }

    pub fn without(mut self, paths: &[&str]) -> Self {
        paths.iter().for_each(|path| self.remove(path));
        self
    }

    fn child_or_new(&mut self, name: &str) -> &mut Self {
        let position = self.children.iter().position(|child| child.name == name).unwrap_or_else(|| {
            self.children.push(Self::new(name));
            self.children.len() - 1
        });
        &mut self.children[position]
    }
}

impl Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{}", self.name)?;
        for (name, value) in &self.attributes {
            write!(f, " {name}='{}'", escape(value))?;
        }
        write!(f, ">{}", escape(&self.text))?;
        self.children.iter().try_for_each(|child| child.fmt(f))?;
        write!(f, "</{}>", self.name)
    }
}
