use fleetd_daemon::api::UnmanagedVm;
use fleetd_provision::fleet::Fleet;
use fleetd_provision::plan::Settings;
use fleetd_provision::vm::Link;
use serde_json::{Value, json};

use super::*;

/// Every secret in these starts with `planted`.
const TELMATE: &str = include_str!("../../../../../../tests/terraform/telmate.tfstate");
const OLD_LIBVIRT: &str = include_str!("../../../../../../tests/terraform/libvirt-0.8.tfstate");
const NEW_LIBVIRT: &str = include_str!("../../../../../../tests/terraform/libvirt-0.9.tfstate");
const UUID: &str = "00000000-0000-4000-7000-000000000001";

fn addresses(bytes: &[u8]) -> Vec<String> {
    state::read(bytes).unwrap().iter().map(|instance| instance.address.to_string()).collect()
}

#[test]
fn a_state_is_read_as_powershell_and_editors_save_it() {
    let windows = format!("\u{feff}{}", TELMATE.replace('\n', "\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| Vec::from_iter(windows.encode_utf16().flat_map(order));
    for saved in [windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(addresses(&saved), addresses(TELMATE.as_bytes()));
    }
    assert_eq!(addresses(br#"{"version": 4, "resources": null}"#), [""; 0]);
}

#[test]
fn what_is_no_state_is_named_and_never_quoted() {
    let edited = |from: &str, to: &str| TELMATE.replacen(from, to, 1).into_bytes();
    let cases: &[(&[u8], &str)] = &[
        (b" \r\n", "is empty"),
        (&TELMATE.as_bytes()[..TELMATE.find("-password").unwrap()], "cut off at line"),
        (&edited("\"planted-password\"", "planted"), "not valid JSON at line"),
        (&[TELMATE, TELMATE].concat().into_bytes(), "not valid JSON"),
        (&edited("\"version\": 4", "\"version\": \"planted\""), "no `version`"),
        (&edited("\"version\": 4", "\"version\": 3"), "version 3"),
        (&edited("\"version\": 4", "\"version\": 5"), "version 5"),
        (&edited("\"managed\"", "\"planted\""), "entry 1 of `resources`"),
        (&edited("\"worker\"", "\"planted\\n}\""), "entry 1 of `resources`"),
        (&edited("\"attributes\": {", "\"attributes\": \"planted\", \"x\": {"), "entry 1 of `resources`"),
        (br#"{"version": 4, "resources": "planted"}"#, "not a list"),
        (br#"{"serial": 1, "encrypted_data": "planted", "encryption_version": "v0"}"#, "is encrypted"),
        (br#"{"version": "ENC[planted]", "sops": {}}"#, "SOPS"),
        (br#"{"format_version": "1.0", "values": {"a": "planted"}}"#, "show -json"),
        (br#"{"version": 3, "backend": {"config": {"secret_key": "planted"}}}"#, "where the backend keeps"),
        (b"PK\x03\x04planted", "saved plan"),
        (b"\x1f\x8bplanted", "compressed"),
        (b"password = \"planted\"", "starts with `{`"),
        (&"{\"planted\": ".repeat(100_000).into_bytes(), "not valid JSON"),
    ];
    for (bytes, expected) in cases {
        let message = state::read(bytes).err().expect(expected).to_string();
        assert!(message.contains(expected) && !message.contains("planted"), "{expected}: {message}");
    }
}

#[test]
fn fuzzing_a_state_shows_no_secret() {
    fleetd_fuzz::bytes(&[TELMATE, OLD_LIBVIRT, NEW_LIBVIRT], |bytes| {
        let read = state::read(bytes);
        assert!(read.as_ref().err().is_none_or(|problem| !problem.to_string().contains("planted")));
        read.is_ok()
    });
}

fn domain(name: &str, uuid: &str, mac: &str) -> UnmanagedVm {
    let nics = Some([(0, Link { mac: Some(mac.into()), ..Link::default() })].into());
    let settings = Some(Settings { uuid: Some(uuid.into()), nics, ..Settings::default() });
    UnmanagedVm {
        guest: UnmanagedGuest { name: Some(name.into()), ..UnmanagedGuest::default() },
        settings,
        obstacle: None,
    }
}

/// The name of the domain that is found, or else why none is.
fn search(attributes: Value, sites: Vec<(&str, Vec<UnmanagedVm>)>, silent: &[&str]) -> String {
    let object = fleetd_provision::providers::terraform::Object::read("libvirt_domain", &attributes);
    let Kind::Vm(identity) = object.kind else { panic!("it is no VM") };
    let sites = Vec::from_iter(sites.into_iter().map(|(site, vms)| Unmanaged {
        site: site.into(),
        vms,
        error: None,
        not_backed_up: Default::default(),
    }));
    match matching::find(&identity, &matching::candidates(&sites, &[], &Fleet::default()), silent) {
        Match::One(found) => format!("{} on {}", found.identity.name.as_ref().unwrap(), found.site),
        Match::Several(sites) => sites.join(" or "),
        Match::Nothing(reason) => reason,
    }
}

#[test]
fn a_domain_is_known_by_its_uuid_and_else_by_its_name_and_mac() {
    let (mac, other_mac, other_uuid) = ("52:54:00:00:00:0a", "52:54:00:00:00:0b", &UUID.replace('7', "8"));
    let twins = || vec![("a", vec![domain("app", other_uuid, other_mac)]), ("b", vec![domain("app", UUID, mac)])];
    let only = |vm| vec![("a", vec![vm])];
    for attributes in [json!({"id": UUID, "name": "app"}), json!({"id": 3, "uuid": UUID, "name": "app"})] {
        assert_eq!(search(attributes.clone(), twins(), &["c"]), "app on b");
        assert_eq!(search(attributes.clone(), only(domain("renamed", UUID, mac)), &[]), "renamed on a");
        assert!(search(attributes, only(domain("app", other_uuid, mac)), &[]).contains("another uuid"));
    }
    let with_mac = json!({"name": "app", "devices": {"interfaces": [{"mac": mac.to_uppercase()}]}});
    assert_eq!(search(with_mac.clone(), twins(), &[]), "app on b");
    assert!(search(with_mac, only(domain("other", UUID, mac)), &[]).contains("another name"));
    assert_eq!(search(json!({"name": "app"}), twins(), &[]), "a or b");
    assert!(search(json!({"name": "app"}), only(domain("app", UUID, mac)), &["c"]).contains("may be on c"));
    assert!(search(json!({}), twins(), &[]).contains("no id"));
}

#[test]
fn terraform_forgets_what_only_an_adopted_domain_needs() {
    for (fixture, seed_volume) in [(OLD_LIBVIRT, None), (NEW_LIBVIRT, Some("libvirt_volume.seed"))] {
        let instances = state::read(fixture.as_bytes()).unwrap();
        let handover = Handover::new(&instances, &[(0, Ok("app".parse().unwrap()))].into());
        let always = ["libvirt_domain.app", "libvirt_volume.app", "libvirt_volume.base", "libvirt_cloudinit_disk.seed"];
        let expected = always.into_iter().chain(seed_volume).chain(["libvirt_network.inner"]);
        assert_eq!(handover.removed, Vec::from_iter(expected));
        let leftovers = handover.leftovers();
        assert!(leftovers.contains("known to need it\n  libvirt_volume.spare\n"), "{leftovers}");
        assert!(leftovers.contains("never let Terraform destroy it\n  libvirt_pool.default\n"), "{leftovers}");

        let refused = Handover::new(&instances, &[(0, Err("it is gone".into()))].into());
        assert_eq!((refused.configuration().as_str(), refused.not_taken.len()), ("", instances.len()));
    }
}

fn state_of(resources: &[(&str, &str, &str, Value)]) -> Vec<Instance> {
    let resource = |(module, kind, name, instance): &(&str, &str, &str, Value)| json!({"mode": "managed", "module": module, "type": kind, "name": name, "instances": [instance]});
    let state = json!({"version": 4, "resources": Vec::from_iter(resources.iter().map(resource))});
    state::read(state.to_string().as_bytes()).unwrap()
}

#[test]
fn terraform_is_never_left_to_destroy_a_volume_that_is_in_use() {
    let domain = json!({"attributes": {"name": "a", "disk": [{"block_device": "/dev/vg/data"}]}});
    let volume = json!({"attributes": {"id": "/dev/vg/data"}});
    let adopted = Outcomes::from([(0, Ok("a".parse().unwrap()))]);

    let deposed = json!({"deposed": "0a", "attributes": volume["attributes"]});
    let instances = state_of(&[("", "libvirt_domain", "a", domain.clone()), ("", "libvirt_volume", "a", deposed)]);
    assert_eq!(Handover::new(&instances, &adopted).removed, ["libvirt_domain.a", "libvirt_volume.a"]);

    let both = ["module.vm[0]", "module.vm[1]"].map(|module| {
        [(module, "libvirt_domain", "a", domain.clone()), (module, "libvirt_volume", "a", volume.clone())]
    });
    let handover = Handover::new(&state_of(&both.concat()), &adopted);
    let forgotten = ["domain", "volume"].map(|kind| format!("tofu state rm 'module.vm[0].libvirt_{kind}.a'"));
    assert_eq!(handover.commands, forgotten);
    assert!(handover.configuration().ends_with("destroy them.\n# - module.vm[1].libvirt_volume.a"));
}
