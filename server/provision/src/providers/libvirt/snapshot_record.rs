//! libvirt's record of a snapshot. There is no I/O here.

use jiff::Timestamp;
use roxmltree::Node;

use super::devices::Drive;
use super::domain::Domain;
use super::tag::Tag;
use super::xml::{self, Edits, Element, element, escape};
use crate::providers::Result;
use crate::vm::Snapshot;

pub(super) struct SnapshotRecord {
    xml: String,
    pub snapshot: Snapshot,
    /// Whether it is in files of its own, as `virsh snapshot-create --disk-only` makes them.
    pub is_external: bool,
    /// The disks that have it inside their images, as they were defined then.
    pub disks: Vec<Drive>,
}

fn entries<'a>(root: Node<'a, 'a>, kind: &'static str) -> impl Iterator<Item = Node<'a, 'a>> {
    let all = root.at("disks").into_iter().flat_map(|disks| disks.all("disk"));
    all.filter(move |entry| entry.get("@snapshot") == Some(kind))
}

fn entry(slot: &str, is_held: bool) -> String {
    format!("<disk name='{}' snapshot='{}'/>", escape(slot), if is_held { "internal" } else { "no" })
}

/// libvirt takes a record that leaves a disk out only if the disk's own definition there says so too.
fn left_out(disk: &Tag) -> String {
    disk.clone().with("@snapshot", "no").to_string()
}

/// The record of a snapshot in all of a domain's own disks. It is that of a stopped domain, so it has no memory.
pub(super) fn new_record(snapshot: &Snapshot, parent: Option<&str>, domain: &Domain) -> Result<String> {
    let (name, description) = (element("name", &snapshot.name), element("description", &snapshot.description));
    let time = element("creationTime", snapshot.taken.unwrap_or_else(Timestamp::now).as_second());
    let parent = parent.map(|name| format!("<parent>{}</parent>", element("name", name))).unwrap_or_default();
    let disks: String = domain.drives.iter().map(|drive| entry(&drive.slot, drive.is_own_disk)).collect();
    let others = domain.drives.iter().filter(|drive| !drive.is_own_disk);
    let domain =
        domain.edited(|_, _, edits| others.for_each(|it| edits.replace(it.place.clone(), left_out(&it.tag))))?;
    Ok(format!(
        "<domainsnapshot>{name}{description}<state>shutoff</state>{parent}{time}<memory snapshot='no'/>\
         <disks>{disks}</disks>{}</domainsnapshot>",
        domain.xml
    ))
}

impl SnapshotRecord {
    pub fn parse(text: &str) -> Result<Self> {
        let document = xml::parse(text)?;
        let root = document.root_element();
        let then = root.at("domain").map(|domain| Domain::parse(domain.source())).transpose()?;
        let is_held = |disk: &Drive| entries(root, "internal").any(|entry| entry.get("@name") == Some(&disk.slot));
        Ok(Self {
            xml: text.into(),
            snapshot: Snapshot {
                name: root.get("name").unwrap_or_default().into(),
                description: root.get("description").unwrap_or_default().into(),
                taken: root.get("creationTime").and_then(|time| Timestamp::from_second(time.parse().ok()?).ok()),
            },
            is_external: entries(root, "external").next().is_some(),
            disks: then.into_iter().flat_map(|domain| domain.drives).filter(is_held).collect(),
        })
    }

    /// The record without the disk in this slot, or `None` if it does not hold that.
    pub fn without_disk(&self, slot: &str) -> Result<Option<String>> {
        let document = xml::parse(&self.xml)?;
        let Some(held) = entries(document.root_element(), "internal").find(|it| it.get("@name") == Some(slot)) else {
            return Ok(None);
        };
        let mut edits = Edits::default();
        edits.replace(held.range(), entry(slot, false));
        let disks = document.root_element().at("domain/devices").into_iter().flat_map(|devices| devices.all("disk"));
        for disk in disks.filter(|disk| disk.get("target/@dev") == Some(slot)) {
            edits.replace(disk.range(), left_out(&Tag::copy_of(disk)));
        }
        Ok(Some(edits.applied_to(&self.xml)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzing_snapshot_records() {
        let domain = "<domain><devices><disk device='disk'><target dev='vda'/></disk></devices></domain>";
        let snapshot = Snapshot { name: "a".into(), description: "<b>".into(), taken: Some(Timestamp::UNIX_EPOCH) };
        let sample = new_record(&snapshot, Some("c"), &Domain::parse(domain).unwrap()).unwrap();
        assert_eq!(SnapshotRecord::parse(&sample).unwrap().snapshot, snapshot);
        fleetd_fuzz::texts(&[&sample], |text| {
            SnapshotRecord::parse(text).and_then(|it| it.without_disk("vda")).is_ok()
        });
    }
}
