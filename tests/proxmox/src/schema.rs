//! Checks requests against Proxmox's own description of its API, which is not part of this repository.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Context;
use regex::Regex;
use serde_json::{Map, Value, json};

use crate::Version;
use crate::http::{Refusal, Request};

pub(crate) struct Schema(Map<String, Value>);

impl Schema {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let text = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut paths: Map<String, Value> = serde_json::from_slice(&text)?;
        // A copy may hold only part of the API. These two lists take the same flags as that of the zones.
        let flag = json!({"type": "boolean", "optional": 1});
        for (path, is_new) in [("/cluster/sdn/controllers", false), ("/cluster/sdn/fabrics/all", true)] {
            let parameters = json!({"properties": {"pending": flag, "running": flag}});
            paths.entry(path).or_insert(json!({"GET": {"parameters": parameters, "pve8": {"absent": is_new}}}));
        }
        // These two take no parameters of their own.
        paths.entry("/cluster/config/nodes").or_insert(json!({"GET": {}}));
        let parameters = json!({"properties": {"node": {"type": "string", "format": "pve-node"}}});
        paths.entry("/nodes/{node}/ceph/status").or_insert(json!({"GET": {"parameters": parameters}}));
        Ok(Self(paths))
    }

    pub fn check(&self, request: &Request, version: Version) -> Result<(), Refusal> {
        let unknown = || request.not_implemented();
        let matches = self
            .0
            .iter()
            .filter_map(|(pattern, methods)| Some((bind_path(pattern, &request.path)?, methods.get(&request.method)?)));
        let (mut values, method) = matches.min_by_key(|(bound, _)| bound.len()).ok_or_else(unknown)?;
        values.extend(request.parameters.clone());

        let mut definitions = method["parameters"]["properties"].as_object().cloned().unwrap_or_default();
        if version == Version::Pve8 {
            let older = &method["pve8"];
            if is_set(&older["absent"]) {
                return Err(unknown());
            }
            definitions.extend(older["parameters"].as_object().cloned().unwrap_or_default());
            definitions.retain(|name, _| {
                !older["parameters_absent"].as_array().is_some_and(|absent| absent.contains(&name.as_str().into()))
            });
        }
        for (name, value) in &values {
            let definition = definitions.get(name).or_else(|| definitions.get(&self.numbered(name)?));
            let definition = definition.ok_or_else(|| Refusal::parameter(name, "property is not defined in schema"))?;
            if definition["type"] != "array" && request.all(name).len() > 1 {
                return Err(Refusal::parameter(name, "type check failed - got ARRAY"));
            }
            if let Some(other) = definition["requires"].as_str().filter(|other| !values.contains_key(*other)) {
                return Err(Refusal::parameter(other, format!("missing property - '{name}' requires this property")));
            }
            let refuse = |why| Refusal::parameter(name, why);
            self.check_value(definition, value, false).map_err(refuse)?;
            for item in request.all(name).iter().filter(|_| definition["type"] == "array") {
                self.check_value(&definition["items"], item, false).map_err(refuse)?;
            }
        }
        match definitions
            .iter()
            .find(|(name, definition)| !is_set(&definition["optional"]) && !values.contains_key(*name))
        {
            Some((name, _)) => Err(Refusal::parameter(name, "property is missing and it is not optional")),
            None => Ok(()),
        }
    }

    /// `net3` is described as `net[n]`.
    fn numbered(&self, name: &str) -> Option<String> {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        (name[stem.len()..].parse::<u64>().ok()? <= self.0["max_index"][stem].as_u64()?).then(|| format!("{stem}[n]"))
    }

    fn check_value(&self, definition: &Value, value: &str, in_property_string: bool) -> Result<(), String> {
        let limit = |name: &str| definition[name].as_f64().or_else(|| definition[name].as_str()?.parse().ok());
        let in_range = |number: f64| {
            limit("minimum").is_none_or(|least| number >= least) && limit("maximum").is_none_or(|most| number <= most)
        };
        let booleans: &[&str] =
            if in_property_string { &["0", "1", "on", "off", "yes", "no", "true", "false"] } else { &["0", "1"] };
        let checks = [
            (
                "type",
                match definition["type"].as_str() {
                    Some("boolean") => booleans.contains(&value),
                    Some("integer") => value.parse::<i64>().is_ok_and(|number| in_range(number as f64)),
                    Some("number") => value.parse().is_ok_and(in_range),
                    _ => true,
                },
            ),
            ("enumeration", definition["enum"].as_array().is_none_or(|choices| choices.contains(&value.into()))),
            ("length", limit("maxLength").is_none_or(|most| value.chars().count() as f64 <= most)),
            ("pattern", definition["pattern"].as_str().is_none_or(|pattern| matches_whole(pattern, value))),
        ];
        if let Some((check, _)) = checks.iter().find(|(_, passed)| !passed) {
            return Err(format!("{check} check failed - got '{value}'"));
        }
        match &definition["format"] {
            Value::Object(keys) => self.check_property_string(keys, value),
            Value::String(name) => match self.0["formats"][name].as_object() {
                Some(keys) => self.check_property_string(keys, value),
                None if has_format(name, value) => Ok(()),
                None => Err(format!("invalid format - '{value}' is not a valid {name}")),
            },
            _ => Ok(()),
        }
    }

    fn check_property_string(&self, keys: &Map<String, Value>, text: &str) -> Result<(), String> {
        let default_key =
            keys.iter().find(|(_, definition)| is_set(&definition["default_key"])).map(|(key, _)| key.as_str());
        let mut given = BTreeMap::new();
        for part in text.split(',').filter(|part| !part.is_empty()) {
            let (key, value) =
                part.split_once('=').or(default_key.map(|key| (key, part))).ok_or("value without key")?;
            let definition = keys.get(key).ok_or_else(|| format!("{key}: property is not defined in schema"))?;
            given.extend(definition["keyAlias"].as_str().map(|named| (named, key)));
            if given.insert(definition["alias"].as_str().unwrap_or(key), value).is_some() {
                return Err(format!("duplicate key in comma-separated list property: {key}"));
            }
        }
        for (key, definition) in keys.iter().filter(|(_, definition)| definition.get("alias").is_none()) {
            match (given.get(key.as_str()), definition["requires"].as_str()) {
                (Some(_), Some(other)) if !given.contains_key(other) => return Err(format!("{key} requires {other}")),
                (Some(value), _) => self.check_value(definition, value, true).map_err(|why| format!("{key}: {why}"))?,
                (None, _) if !is_set(&definition["optional"]) => return Err(format!("{key}: property is missing")),
                (None, _) => {}
            }
        }
        Ok(())
    }
}

fn is_set(flag: &Value) -> bool {
    *flag == 1 || *flag == "1" || *flag == true
}

fn bind_path(pattern: &str, path: &str) -> Option<BTreeMap<String, String>> {
    let wanted: Vec<&str> = pattern.split('/').collect();
    // A volume id may have slashes of its own.
    let most = if pattern.ends_with("{volume}") { wanted.len() } else { usize::MAX };
    let given: Vec<&str> = path.splitn(most, '/').collect();
    let pairs = || wanted.iter().zip(&given);
    let fits = wanted.len() == given.len() && pairs().all(|(wanted, given)| wanted.starts_with('{') || wanted == given);
    fits.then(|| {
        pairs()
            .filter_map(|(wanted, given)| {
                Some((wanted.strip_prefix('{')?.strip_suffix('}')?.into(), given.to_string()))
            })
            .collect()
    })
}

pub(crate) fn matches_whole(pattern: &str, value: &str) -> bool {
    // Compiling takes longer than all the rest of a request.
    static COMPILED: Mutex<BTreeMap<String, Option<Arc<Regex>>>> = Mutex::new(BTreeMap::new());
    let compile = || {
        let translated = pattern.replace("(?^", "(?").replace(r"\w", "[[:word:]]");
        Regex::new(&format!("^(?:{translated})$")).ok().map(Arc::new)
    };
    let regex =
        COMPILED.lock().unwrap_or_else(PoisonError::into_inner).entry(pattern.into()).or_insert_with(compile).clone();
    regex.is_some_and(|regex| regex.is_match(value))
}

/// The formats that Proxmox checks in Perl, as far as they are documented.
fn has_format(name: &str, value: &str) -> bool {
    const DNS_NAME: &str = r"([a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?\.)*[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?";
    if let Some(item) = name.strip_suffix("-list") {
        return value.split([',', ';', ' ']).filter(|part| !part.is_empty()).all(|part| has_format(item, part));
    }
    match name {
        "dns-name" | "pve-node" => matches_whole(DNS_NAME, value),
        "address" => value.parse::<IpAddr>().is_ok() || matches_whole(DNS_NAME, value),
        "pve-configid" => matches_whole("(?i)[a-z][a-z0-9_-]+", value),
        "pve-vmid" => matches_whole("[1-9][0-9]{2,8}", value),
        "pve-storage-id" => matches_whole("(?i)[a-z][a-z0-9._-]*[a-z0-9]", value),
        "pve-ha-resource-id" => matches_whole("(vm|ct):[0-9]+", value),
        "pve-ha-resource-or-vm-id" => matches_whole("((vm|ct):)?[0-9]+", value),
        "pve-ha-node" | "pve-ha-group-node" => matches_whole("[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?(:[0-9]+)?", value),
        "pve-tag" => matches_whole("(?i)[a-z0-9_][a-z0-9_+.-]*", value),
        "pve-volume-id" => matches_whole("[A-Za-z][A-Za-z0-9._-]*:.+", value),
        "mac-addr" => matches_whole("(?i)[0-9a-f]{2}(:[0-9a-f]{2}){5}", value),
        "ipv4" => value.parse::<Ipv4Addr>().is_ok(),
        "ipv6" => value.parse::<Ipv6Addr>().is_ok(),
        "ip" => value.parse::<IpAddr>().is_ok(),
        "lxc-ip-with-ll-iface" => has_format("ip", value.split('%').next().unwrap_or_default()),
        "pve-lxc-mp-string" => {
            !value.starts_with("../") && value.split('/').skip(1).all(|part| part != "." && part != "..")
        }
        "pve-lxc-dev-string" => value.starts_with("/dev/") && has_format("pve-lxc-mp-string", value),
        "urlencoded" => matches_whole("[-%a-zA-Z0-9_.!~*'()]*", value),
        "pve-ipv6-config" => {
            ["auto", "dhcp", "manual"].contains(&value)
                || value
                    .split_once('/')
                    .is_some_and(|(ip, prefix)| has_format("ipv6", ip) && prefix.parse::<u8>().is_ok())
        }
        "pve-ipv4-config" => {
            ["dhcp", "manual"].contains(&value)
                || value
                    .split_once('/')
                    .is_some_and(|(ip, prefix)| has_format("ipv4", ip) && prefix.parse::<u8>().is_ok())
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a copy of Proxmox's API schema, named by PROXMOX_API_SCHEMA"]
    fn what_proxmox_is_known_to_refuse_is_refused() {
        let schema = Schema::load(std::env::var(crate::SCHEMA_VARIABLE).unwrap().as_ref()).unwrap();
        for (request, form, is_valid) in [
            ("PUT config", "memory=current=2048&onboot=1&net3=virtio=BC:24:11:00:00:01,firewall=yes&tags=a;B", true),
            ("PUT config", "memory=2G", false),
            ("PUT config", "onboot=true", false),
            ("PUT config", "name=a_b", false),
            ("PUT config", "tags=a:b", false),
            ("PUT config", "net32=virtio", false),
            ("PUT config", "net0=bridge=vmbr0", false),
            ("PUT config", "ipconfig0=ip=192.0.2.1", false),
            ("PUT resize", "disk=scsi0&size=32G", true),
            ("PUT resize", "disk=scsi0&size=32GiB", false),
            ("POST clone", "newid=100&tags=a", false),
            ("POST clone", "name=a", false),
            ("POST resize", "", false),
        ] {
            let (method, ending) = request.split_once(' ').unwrap();
            let parameters = form
                .split('&')
                .filter_map(|pair| pair.split_once('='))
                .map(|(name, value)| (name.into(), value.into()))
                .collect();
            let request = Request {
                method: method.into(),
                path: format!("/nodes/pve/qemu/100/{ending}"),
                parameters,
                ..Request::default()
            };
            for version in [Version::Pve8, Version::Pve9] {
                assert_eq!(schema.check(&request, version).is_ok(), is_valid, "{form}");
            }
        }

        for (first_item, is_valid) in [("node=a,id=10c4:ea60", true), ("node=a,id=stick", false)] {
            let pairs = [("id", "zigbee"), ("map", first_item), ("map", "node=b,id=10c4:ea60")];
            let request = Request {
                method: "POST".into(),
                path: "/cluster/mapping/usb".into(),
                parameters: crate::values(&pairs),
                pairs: pairs.map(|(name, value)| (name.into(), value.into())).into(),
                ..Request::default()
            };
            assert_eq!(schema.check(&request, Version::Pve9).is_ok(), is_valid, "{first_item}");
        }
    }
}
