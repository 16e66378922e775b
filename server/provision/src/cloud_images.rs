//! The cloud images that `fleetd init` offers. Their checksums change, so those are read from the publishers.

use std::time::Duration;

use serde_json::Value;

use crate::vm::Image;

const LOOKUP_TIME: Duration = Duration::from_secs(20);

pub struct CloudImage {
    pub name: &'static str,
    /// The publisher's list.
    pub index: &'static str,
    /// The image, beside a list of checksums. `None` for Fedora's list of releases.
    file: Option<&'static str>,
}

pub const CLOUD_IMAGES: [CloudImage; 3] = [
    CloudImage {
        name: "debian-13",
        index: "https://cloud.debian.org/images/cloud/trixie/latest/SHA512SUMS",
        file: Some("debian-13-genericcloud-amd64.qcow2"),
    },
    CloudImage {
        name: "ubuntu-26-04",
        index: "https://cloud-images.ubuntu.com/releases/26.04/release/SHA256SUMS",
        file: Some("ubuntu-26.04-server-cloudimg-amd64.img"),
    },
    CloudImage { name: "fedora", index: "https://fedoraproject.org/releases.json", file: None },
];

impl CloudImage {
    pub async fn look_up(&self) -> Result<Image, String> {
        fleetd_shared::tls::install_provider();
        let fetch = async {
            reqwest::Client::builder()
                .timeout(LOOKUP_TIME)
                .build()?
                .get(self.index)
                .send()
                .await?
                .error_for_status()?
                .text()
                .await
        };
        let index = fetch.await.map_err(|error| format!("cannot read {}: {}", self.index, error.without_url()))?;
        self.find_in(&index).ok_or_else(|| format!("{} does not list the image", self.index))
    }

    fn find_in(&self, index: &str) -> Option<Image> {
        let Some(file) = self.file else { return newest_fedora(&serde_json::from_str::<Vec<Value>>(index).ok()?) };
        let (checksum, _) = index
            .lines()
            .filter_map(|line| line.split_once(' '))
            .find(|(_, name)| name.trim_start_matches([' ', '*']) == file)?;
        Some(Image { url: Some(format!("{}/{file}", self.index.rsplit_once('/')?.0)), checksum: checksum.into() })
    }
}

/// A beta's version is not a number.
fn newest_fedora(releases: &[Value]) -> Option<Image> {
    let image = |release: &Value| {
        let url = release["link"]
            .as_str()
            .filter(|url| url.contains("Cloud-Base-Generic") && url.ends_with(".x86_64.qcow2"))?;
        Some((
            release["version"].as_str()?.parse::<u32>().ok()?,
            Image { url: Some(url.into()), checksum: release["sha256"].as_str()?.into() },
        ))
    };
    releases.iter().filter_map(image).max_by_key(|(version, _)| *version).map(|(_, image)| image)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_publishers_list_gives_the_image_and_its_checksum() {
        let [debian, ubuntu, fedora] = &CLOUD_IMAGES;
        let found =
            debian.find_in("aa  debian-13-generic-amd64.qcow2\nbb  debian-13-genericcloud-amd64.qcow2\n").unwrap();
        assert!(found.checksum == "bb" && found.url.unwrap().ends_with("/latest/debian-13-genericcloud-amd64.qcow2"));
        assert_eq!(ubuntu.find_in("cc *ubuntu-26.04-server-cloudimg-amd64.img\n").unwrap().checksum, "cc");
        let release = |version: &str| json!({"version": version, "sha256": version, "link": "https://example.org/Fedora-Cloud-Base-Generic.x86_64.qcow2"});
        assert_eq!(fedora.find_in(&json!(["44", "46 Beta", "45"].map(release)).to_string()).unwrap().checksum, "45");
        assert_eq!(debian.find_in("<html>"), None);
    }
}
