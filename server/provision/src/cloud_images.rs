//! The cloud images that `fleetd init` offers. Each is looked up at its publisher, and named by the URL of one dated
//! build: the file behind a "latest" URL changes, and then no longer has the checksum that was written down.

use std::time::Duration;

use serde_json::Value;

use crate::vm::Image;

const LOOKUP_TIME: Duration = Duration::from_secs(20);

pub struct CloudImage {
    pub name: &'static str,
    publisher: Publisher,
}

/// `folder` holds a folder for each build. `stem` is the image's file name, without a build or an ending.
#[derive(Clone, Copy)]
enum Publisher {
    Debian { folder: &'static str, stem: &'static str },
    Ubuntu { folder: &'static str, stem: &'static str },
    Fedora { releases: &'static str },
}

pub const CLOUD_IMAGES: [CloudImage; 3] = [
    CloudImage {
        name: "debian-13",
        publisher: Publisher::Debian {
            folder: "https://cloud.debian.org/images/cloud/trixie",
            stem: "debian-13-genericcloud-amd64",
        },
    },
    CloudImage {
        name: "ubuntu-26-04",
        publisher: Publisher::Ubuntu {
            folder: "https://cloud-images.ubuntu.com/releases/resolute",
            stem: "ubuntu-26.04-server-cloudimg-amd64",
        },
    },
    CloudImage { name: "fedora", publisher: Publisher::Fedora { releases: "https://fedoraproject.org/releases.json" } },
];

impl CloudImage {
    pub async fn look_up(&self) -> Result<Image, String> {
        self.look_up_with(download).await
    }

    /// The checksum comes from the dated folder too, so a build that appears meanwhile cannot be mixed in.
    async fn look_up_with(&self, read: impl AsyncFn(&str) -> Result<String, String>) -> Result<Image, String> {
        let (folder, file, checksums) = match self.publisher {
            Publisher::Debian { folder, stem } => {
                let url = format!("{folder}/latest/{stem}.json");
                let build = debian_build(&read(&url).await?).ok_or_else(|| names_no_build(&url))?;
                (format!("{folder}/{build}"), format!("{stem}-{build}.qcow2"), "SHA512SUMS")
            }
            Publisher::Ubuntu { folder, stem } => {
                let url = format!("{folder}/release/unpacked/build-info.txt");
                let build = ubuntu_build(&read(&url).await?).ok_or_else(|| names_no_build(&url))?;
                (format!("{folder}/release-{build}"), format!("{stem}.img"), "SHA256SUMS")
            }
            Publisher::Fedora { releases } => {
                return newest_fedora(&read(releases).await?).ok_or_else(|| lists_no_image(releases));
            }
        };
        let url = format!("{folder}/{checksums}");
        let checksum = checksum_of(&file, &read(&url).await?).ok_or_else(|| lists_no_image(&url))?;
        Ok(Image::at_url(format!("{folder}/{file}"), checksum))
    }
}

fn names_no_build(url: &str) -> String {
    format!("{url} does not say which build is the newest")
}

fn lists_no_image(url: &str) -> String {
    format!("{url} does not list the image")
}

async fn download(url: &str) -> Result<String, String> {
    fleetd_shared::tls::install_provider();
    let fetch = async {
        let client = reqwest::Client::builder().timeout(LOOKUP_TIME).build()?;
        client.get(url).send().await?.error_for_status()?.text().await
    };
    fetch.await.map_err(|error| format!("cannot read {url}: {}", error.without_url()))
}

/// Like `20251117-2299`, from the manifest that lies beside each image.
fn debian_build(manifest: &str) -> Option<String> {
    let manifest: Value = serde_json::from_str(manifest).ok()?;
    let mut items = manifest["items"].as_array()?.iter();
    dated(items.find_map(|item| item["metadata"]["labels"]["cloud.debian.org/version"].as_str())?)
}

/// Like `20260927`, or `20260927.1` for a second build on that day.
fn ubuntu_build(build_info: &str) -> Option<String> {
    dated(build_info.lines().find_map(|line| line.strip_prefix("serial="))?)
}

/// A build becomes part of a URL, so it may hold nothing but a date and a number.
fn dated(build: &str) -> Option<String> {
    let is_number = |part: &str| part.parse::<u64>().is_ok();
    build.split(['-', '.']).all(is_number).then(|| build.into())
}

/// From a list as `sha256sum` prints it.
fn checksum_of(file: &str, list: &str) -> Option<String> {
    let mut entries = list.lines().filter_map(|line| line.split_once(' '));
    entries.find(|(_, name)| name.trim_start_matches([' ', '*']) == file).map(|(checksum, _)| checksum.into())
}

/// Each release has a URL of its own. A beta's version is not a number.
fn newest_fedora(releases: &str) -> Option<Image> {
    let image = |release: &Value| {
        let url = release["link"]
            .as_str()
            .filter(|url| url.contains("Cloud-Base-Generic") && url.ends_with(".x86_64.qcow2"))?;
        Some((
            release["version"].as_str()?.parse::<u32>().ok()?,
            Image::at_url(url.into(), release["sha256"].as_str()?.into()),
        ))
    };
    let releases: Vec<Value> = serde_json::from_str(releases).ok()?;
    releases.iter().filter_map(image).max_by_key(|(version, _)| *version).map(|(_, image)| image)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each page is the end of its URL, and its text.
    async fn look_up(image: &CloudImage, pages: &[(&str, &str)]) -> Result<(String, String), String> {
        let read = async |url: &str| {
            let page = pages.iter().find(|(ending, _)| url.ends_with(ending));
            page.map(|(_, text)| text.to_string()).ok_or_else(|| format!("cannot read {url}"))
        };
        image.look_up_with(read).await.map(|found| (found.url.unwrap(), found.checksum))
    }

    #[tokio::test]
    async fn debian_has_the_build_in_its_folder_and_in_its_file() {
        let labels = json!({"cloud.debian.org/version": "20251117-2299"});
        let manifest = json!({"items": [{"kind": "Build", "metadata": {"labels": labels}}]}).to_string();
        let checksums = "aa  debian-13-generic-amd64-20251117-2299.qcow2\n\
                         bb  debian-13-genericcloud-amd64-20251117-2299.qcow2\n";
        let pages =
            [("/latest/debian-13-genericcloud-amd64.json", &*manifest), ("/20251117-2299/SHA512SUMS", checksums)];
        let url = "https://cloud.debian.org/images/cloud/trixie/20251117-2299/\
                   debian-13-genericcloud-amd64-20251117-2299.qcow2";
        assert_eq!(look_up(&CLOUD_IMAGES[0], &pages).await, Ok((url.into(), "bb".into())));
    }

    #[tokio::test]
    async fn ubuntu_has_the_build_in_its_folder_only() {
        let pages = [
            ("/release/unpacked/build-info.txt", "serial=20260927.1\nsuite=resolute\n"),
            ("/release-20260927.1/SHA256SUMS", "cc *ubuntu-26.04-server-cloudimg-amd64.img\n"),
        ];
        let url = "https://cloud-images.ubuntu.com/releases/resolute/release-20260927.1/ubuntu-26.04-server-cloudimg-amd64.img";
        assert_eq!(look_up(&CLOUD_IMAGES[1], &pages).await, Ok((url.into(), "cc".into())));
    }

    #[tokio::test]
    async fn fedora_gives_its_newest_release_that_is_no_beta() {
        let link = "https://example.org/Fedora-Cloud-Base-Generic.x86_64.qcow2";
        let releases =
            ["44", "46 Beta", "45"].map(|version| json!({"version": version, "sha256": version, "link": link}));
        let found = look_up(&CLOUD_IMAGES[2], &[("/releases.json", &json!(releases).to_string())]).await;
        assert_eq!(found, Ok((link.into(), "45".into())));
    }

    #[tokio::test]
    async fn a_page_that_is_not_what_was_expected_is_named() {
        let [debian, ubuntu, _] = &CLOUD_IMAGES;
        for (image, page, problem) in [
            (debian, "<html>", "amd64.json does not say which build is the newest"),
            (ubuntu, "serial=../daily", "build-info.txt does not say which build is the newest"),
            (ubuntu, "serial=20260927", "release-20260927/SHA256SUMS does not list the image"),
        ] {
            let error = look_up(image, &[("", page)]).await.unwrap_err();
            assert!(error.ends_with(problem), "{error}");
        }
    }
}
