//! Functions that only compute: paths, hashes, addresses, versions, dates and banners.

use std::path::PathBuf;
use std::sync::Arc;

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::hashing::Algorithm;
use fleetd_shared::version::{Scheme, without_epoch};
use jiff::Timestamp;
use minijinja::Value;

use super::Functions;
use super::lookup::traverse;
use crate::jinja::Outcome;
use crate::jinja::arguments::{Argument, bind};
use crate::jinja::errors::fail;
use crate::jinja::filters::network::Address;
use crate::jinja::filters::{encoding, normal_path, serialize, wrap};
use crate::jinja::python::objects::Dict;
use crate::jinja::python::{print, strings};
use crate::jinja::scope::Compilation;

pub(super) const FUNCTIONS: Functions = &[
    ("config.valid_fileproto", |_, arguments| with_path(arguments, has_file_scheme)),
    ("file.basename", |_, arguments| with_path(arguments, |path| split_path(path).1.into())),
    ("file.dirname", |_, arguments| with_path(arguments, |path| split_path(path).0.into())),
    ("file.join", |_, parts| Ok(parts.iter().map(print::text).collect::<Outcome<PathBuf>>()?.to_string_lossy().into())),
    ("file.normpath", |_, arguments| with_path(arguments, |path| normal_path(path).into())),
    ("hashutil.base64_b64decode", |_, arguments| encoding::base64_decode(arguments)),
    ("hashutil.base64_b64encode", |_, arguments| encoding::base64_encode(arguments)),
    ("hashutil.base64_decodestring", |_, arguments| encoding::base64_decode(arguments)),
    ("hashutil.base64_encodestring", |_, arguments| base64_lines(arguments)),
    ("hashutil.digest", |_, arguments| digest(arguments, ["instr", "checksum"], "md5")),
    ("hashutil.hmac_compute", |_, arguments| encoding::hmac_hex(arguments)),
    ("hashutil.hmac_signature", |_, arguments| encoding::hmac_matches(arguments)),
    ("hashutil.md5_digest", |_, arguments| encoding::digest(arguments, Algorithm::Md5)),
    ("hashutil.sha256_digest", |_, arguments| encoding::digest(arguments, Algorithm::Sha256)),
    ("hashutil.sha512_digest", |_, arguments| encoding::digest(arguments, Algorithm::Sha512)),
    ("log.critical", discard),
    ("log.debug", discard),
    ("log.error", discard),
    ("log.exception", discard),
    ("log.info", discard),
    ("log.warning", discard),
    ("network.calc_net", |_, arguments| Ok(network(arguments)?.trunc().to_string().into())),
    ("network.convert_cidr", |_, arguments| network(arguments).map(network_parts)),
    ("network.ip_in_subnet", |_, arguments| is_in_subnet(arguments)),
    ("network.is_loopback", |_, arguments| address_is(arguments, "loopback")),
    ("network.is_private", |_, arguments| address_is(arguments, "private")),
    ("pkg.version_cmp", compare_versions),
    ("random.hash", |_, arguments| digest(arguments, ["value", "algorithm"], "sha512")),
    ("slsutil.banner", |_, arguments| banner(arguments)),
    ("slsutil.boolstr", |_, arguments| boolean_text(arguments)),
    ("slsutil.deserialize", |_, arguments| serialize::from_named_format(arguments)),
    ("slsutil.serialize", |_, arguments| serialize::to_named_format(arguments)),
    ("status.time", time),
];

/// A template's log lines may hold pillar, which the server's log must not.
fn discard(_: &Arc<Compilation>, _: &[Value]) -> Outcome {
    Ok(true.into())
}

fn with_path(arguments: &[Value], function: fn(&str) -> Value) -> Outcome {
    bind(arguments, ["path"]).and_then(|[path]| path.text().map(function))
}

fn has_file_scheme(url: &str) -> Value {
    let schemes = ["salt", "file", "http", "https", "ftp", "swift", "s3"];
    url.split_once(':').is_some_and(|(scheme, _)| schemes.contains(&scheme)).into()
}

fn split_path(path: &str) -> (&str, &str) {
    let (directory, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
    (Some(directory.trim_end_matches('/')).filter(|trimmed| !trimmed.is_empty()).unwrap_or(directory), name)
}

fn digest(arguments: &[Value], names: [&'static str; 2], default: &str) -> Outcome {
    let [text, algorithm] = bind(arguments, names)?;
    encoding::digest(&[text.required()?.clone()], algorithm.text_or(default)?.parse().map_err(fail)?)
}

fn base64_lines(arguments: &[Value]) -> Outcome {
    let lines = wrap(&encoding::base64_encode(arguments)?.to_string(), 76, true, false);
    Ok(lines.into_iter().map(|line| line + "\n").collect::<String>().into())
}

fn network(arguments: &[Value]) -> Outcome<ipnet::IpNet> {
    let [ip, mask] = bind(arguments, ["ip_addr", "netmask"])?;
    let mask = mask.some().map(|mask| format!("/{mask}")).unwrap_or_default();
    Address::read(&format!("{}{mask}", ip.text()?).into()).map(|address| address.network)
}

fn network_parts(network: ipnet::IpNet) -> Value {
    let parts = [("network", network.network()), ("netmask", network.netmask()), ("broadcast", network.broadcast())];
    Dict::value(parts.map(|(name, ip)| (name.into(), ip.to_string().into())))
}

fn is_in_subnet(arguments: &[Value]) -> Outcome {
    let [ip, subnet] = bind(arguments, ["ip_addr", "cidr"])?;
    let (ip, subnet) = (Address::read(ip.required()?)?.network.addr(), Address::read(subnet.required()?)?.network);
    // Salt takes a network with host bits for invalid, and answers no.
    Ok((subnet == subnet.trunc() && subnet.contains(&ip)).into())
}

fn address_is(arguments: &[Value], property: &str) -> Outcome {
    let [ip] = bind(arguments, ["ip_addr"])?;
    Ok(Address::read(ip.required()?)?.is(property).into())
}

fn compare_versions(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [left, right, ignores_epoch] = bind(arguments, ["pkg1", "pkg2", "ignore_epoch"])?;
    let is_debian = traverse(&compilation.grains, &"os_family".into(), ":") == Some("Debian".into());
    let read = |version: &Argument| {
        version.printed().map(|text| if ignores_epoch.flag(false) { without_epoch(&text).to_owned() } else { text })
    };
    Ok((if is_debian { Scheme::Dpkg } else { Scheme::Rpm }.compare(&read(&left)?, &read(&right)?) as i8).into())
}

fn boolean_text(arguments: &[Value]) -> Outcome {
    let [value, yes, no] = bind(arguments, ["value", "true", "false"])?;
    Ok(if value.required()?.is_true() { yes.or("true") } else { no.or("false") })
}

/// Times are in UTC.
fn format_time(time: Timestamp, format: &str) -> Outcome {
    jiff::fmt::strtime::format(format, time).map(Value::from).map_err(|error| fail(error.to_string()))
}

fn time(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [format] = bind(arguments, ["format"])?;
    format_time(compilation.now, format.text_or("%A, %d. %B %Y %I:%M%p")?)
}

pub(crate) fn date(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [date, format] = bind(arguments, ["date", "format"])?;
    let parse = |text: String| {
        let from_seconds =
            text.parse::<f64>().ok().and_then(|seconds| Timestamp::from_microsecond((seconds * 1e6) as i64).ok());
        let from_calendar = || text.replace('/', "-").parse::<jiff::civil::DateTime>().ok()?.in_tz("UTC").ok();
        let time = from_seconds.or_else(|| text.parse().ok()).or_else(|| Some(from_calendar()?.timestamp()));
        time.or((text == "now").then_some(compilation.now)).ok_or_else(|| {
            fail(
                Problem::new(format!("`{text}` is not a date"))
                    .next("give seconds since 1970, or write it like 2030-01-31 23:59"),
            )
        })
    };
    let time = if date.some().is_some() { parse(date.printed()?)? } else { compilation.now };
    format_time(time, format.text_or("%Y-%m-%d")?)
}

fn banner(arguments: &[Value]) -> Outcome {
    const TITLE: &str = "MANAGED BY FLEETD";
    const TEXT: &str = "The next state run undoes any edit to this file. Change it in the fleet directory.";
    let [width, mark, border, start, end, title, text, newline] =
        bind(arguments, ["width", "commentchar", "borderchar", "blockstart", "blockend", "title", "text", "newline"])?;
    let (width, mark) = (width.int_or(72)?.clamp(0, 1000) as usize, mark.text_or("#")?);
    let (left, right) = (mark.trim_end(), mark.trim());
    let inside = width.checked_sub(left.chars().count() + right.chars().count()).filter(|inside| *inside > 2);
    let inside = inside.ok_or_else(|| fail(Problem::new("the banner is too narrow").next("raise `width`")))?;
    let rule = format!("{mark}{}{right}", strings::pad("", "ljust", inside, border.text_or("#")?));
    let gap = format!("{mark}{}{mark}", " ".repeat(width.saturating_sub(mark.chars().count() * 2)));
    let paragraph = |text: &str, alignment: &'static str| {
        let lines = wrap(&text.replace(['\n', '\t'], " "), inside - 2, true, true).into_iter();
        lines.map(move |line| format!("{left} {} {right}", strings::pad(&line, alignment, inside - 2, " ")))
    };
    let mut lines: Vec<String> =
        start.optional_text()?.map(String::from).into_iter().chain([rule.clone(), gap.clone()]).collect();
    lines
        .extend(paragraph(title.text_or(TITLE)?, "center").chain([gap]).chain(paragraph(text.text_or(TEXT)?, "ljust")));
    lines.extend(
        [rule].into_iter().chain(end.optional_text()?.map(String::from)).chain(newline.flag(false).then(String::new)),
    );
    Ok(lines.join("\n").into())
}
