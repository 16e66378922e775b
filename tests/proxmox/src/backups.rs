//! Backup jobs. They never run.

use serde_json::{Value, json};

use crate::http::{Refusal, Request};
use crate::properties::{Values, is_among, items, options};
use crate::schema::matches_whole;
use crate::tasks::unix_time;
use crate::{Cluster, Vm, sections};

/// These are sent as property strings, and come back as objects whose values are text.
const NESTED: [&str; 3] = ["prune-backups", "fleecing", "performance"];

/// `path` is below `/cluster/backup`.
pub(crate) fn dispatch(cluster: &mut Cluster, request: &Request, path: &[&str]) -> Result<Value, Refusal> {
    cluster.require("/", if request.method == "GET" { "Sys.Audit" } else { "Sys.Modify" })?;
    let missing = |id: &str| Refusal::parameter("id", format!("No such job '{id}'"));
    match (request.method.as_str(), path) {
        ("GET", []) => return Ok(cluster.backup_jobs.iter().map(|(id, job)| listed(id, job)).collect()),
        ("GET", [id]) => return Ok(show(id, cluster.backup_jobs.get(*id).ok_or_else(|| missing(id))?)),
        ("POST", []) => create(cluster, request)?,
        ("PUT", [id]) => update(cluster, request, id)?,
        ("DELETE", [id]) => drop(cluster.backup_jobs.remove(*id).ok_or_else(|| missing(id))?),
        _ => return Err(request.not_implemented()),
    }
    Ok(Value::Null)
}

/// `vmid` comes back as the text that was sent.
fn show(id: &str, job: &Values) -> Value {
    let mut entry = sections::show(job);
    for (name, text) in NESTED.iter().filter_map(|name| Some((name, job.get(*name)?))) {
        entry[name] = options(text).into_iter().collect();
    }
    entry["id"] = id.into();
    entry["type"] = "vzdump".into();
    entry
}

fn listed(id: &str, job: &Values) -> Value {
    let mut entry = show(id, job);
    entry["next-run"] = (unix_time() + 3600).into();
    entry
}

/// Neither the storage nor the VMs have to exist. The answer does not say which id a job was given.
fn create(cluster: &mut Cluster, request: &Request) -> Result<(), Refusal> {
    let mut job = sections::updated(&Values::new(), request, "id");
    check_request(cluster, request, &job)?;
    if !job.contains_key("schedule") {
        return Err(Refusal::parameter("schedule", "neither 'starttime' nor 'schedule' were set"));
    }
    let id = request.get("id").map_or_else(|| cluster.new_uuid(), String::from);
    if cluster.backup_jobs.contains_key(&id) {
        return Err(format!("Job '{id}' already exists").into());
    }
    job.entry("enabled".into()).or_insert("1".into());
    save(cluster, id, job)
}

/// A new way to select VMs replaces the old one.
fn update(cluster: &mut Cluster, request: &Request, id: &str) -> Result<(), Refusal> {
    let old = cluster.backup_jobs.get(id).ok_or_else(|| "no such vzdump job".to_owned())?;
    let mut job = sections::updated(old, request, "id");
    require_storage(cluster, old)?;
    check_request(cluster, request, &job)?;
    if request.parameters.is_empty() {
        return Err(Refusal::new(500, "no options specified"));
    }
    let replaced = match () {
        () if request.get("vmid").is_some() => "all exclude pool",
        () if request.is("all") => "vmid pool",
        () if job.contains_key("pool") => "vmid all exclude",
        () => "",
    };
    job.retain(|name, _| !is_among(replaced, name));
    save(cluster, id.into(), job)
}

fn save(cluster: &mut Cluster, id: String, mut job: Values) -> Result<(), Refusal> {
    if job.contains_key("exclude") && !job.contains_key("pool") {
        job.insert("all".into(), "1".into());
    }
    if !takes_all(&job) && !job.contains_key("pool") && listed_vms(&job, "vmid").next().is_none() {
        return Err(Refusal::parameter("vmid", "property is missing"));
    }
    cluster.backup_jobs.insert(id, job);
    Ok(())
}

fn require_storage(cluster: &Cluster, job: &Values) -> Result<(), Refusal> {
    cluster.require(&format!("/storage/{}", job.get("storage").map_or("local", String::as_str)), "Datastore.Allocate")
}

fn check_request(cluster: &Cluster, request: &Request, job: &Values) -> Result<(), Refusal> {
    if request.get("schedule").is_some_and(|schedule| !is_calendar_event(schedule)) {
        return Err(Refusal::parameter("schedule", "invalid format - unable to parse calendar event"));
    }
    if let Some(name) = ["tmpdir", "dumpdir", "script"].iter().find(|name| request.get(name).is_some()) {
        return Err(Refusal::parameter(name, "Only root may set this option."));
    }
    require_storage(cluster, job)?;
    if let Some(pool) = request.get("pool") {
        cluster.require_pool(pool)?;
        cluster.require(&format!("/pool/{pool}"), "VM.Backup")?;
    }
    let is_given = |name: &str| request.get(name).is_some_and(|value| !value.is_empty() && value != "0");
    if let Some(name) = ["all", "exclude", "pool"].iter().find(|name| is_given(name) && is_given("vmid")) {
        return Err(Refusal::parameter(name, "option conflicts with option 'vmid'"));
    }
    let mut kept = options(request.get("prune-backups").unwrap_or_default());
    if kept.remove("keep-all").is_some_and(|all| all == "1") && kept.values().any(|count| count != "0") {
        let why = "invalid format - keep-all cannot be set together with other options.";
        return Err(Refusal::parameter("prune-backups", why));
    }
    Ok(())
}

/// A word such as `daily`, or days of the week, a date and a time, of which any may be left out.
pub(crate) fn is_calendar_event(text: &str) -> bool {
    let list = |number: &str| {
        let item = format!(r"(\*|{number}(\.\.{number})?)(/[0-9]+)?");
        format!("{item}(,{item})*")
    };
    let day = "(mon|tue(s)?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?";
    let days = format!(r"{day}((,|\.\.){day})*");
    let date = format!("({}-)?{}-{}", list("[0-9]{4}"), list("(0?[1-9]|1[0-2])"), list("(0?[1-9]|[12][0-9]|3[01])"));
    let (hours, minutes) = (list("([01]?[0-9]|2[0-3])"), list("[0-5]?[0-9]"));
    let time = format!("({hours}:{minutes}(:{minutes})?|{minutes})");
    let word = "minutely|hourly|daily|weekly|monthly|quarterly|semiannually|semi-annually|yearly|annually";
    let pattern = format!("(?i)({word}|{days}( +{date})?( +{time})?|{date}( +{time})?|{time})( +UTC)?");
    matches_whole(&pattern, text)
}

fn takes_all(job: &Values) -> bool {
    job.get("all").is_some_and(|all| all == "1")
}

fn listed_vms<'a>(job: &'a Values, key: &str) -> impl Iterator<Item = u32> + 'a {
    items(job.get(key).map_or("", String::as_str)).filter_map(|vmid| vmid.parse().ok())
}

fn covers(job: &Values, vmid: u32, vm: &Vm) -> bool {
    let is_selected = match job.get("pool") {
        Some(pool) => vm.pool.as_ref() == Some(pool),
        None if takes_all(job) => listed_vms(job, "exclude").all(|other| other != vmid),
        None => listed_vms(job, "vmid").any(|other| other == vmid),
    };
    is_selected && job.get("node").is_none_or(|node| *node == vm.node)
}

/// A job that is disabled still counts, and templates are listed too.
pub(crate) fn not_backed_up(cluster: &Cluster) -> Result<Value, Refusal> {
    cluster.require("/", "Sys.Audit")?;
    let is_covered = |vmid: u32, vm: &Vm| cluster.backup_jobs.values().any(|job| covers(job, vmid, vm));
    let vms = cluster.guests().filter(|(vmid, vm)| cluster.may_audit(*vmid) && !is_covered(*vmid, vm));
    let entry = |(vmid, vm): (u32, &Vm)| {
        let kind = cluster.kind_of(vmid);
        json!({"vmid": vmid, "type": kind.api_name(), "name": vm.config.get(kind.pick("name", "hostname"))})
    };
    Ok(vms.map(entry).collect())
}

/// For a purge. A job that named only this VM is deleted.
pub(crate) fn forget(cluster: &mut Cluster, vmid: u32) {
    cluster.backup_jobs.retain(|_, job| {
        let Some(key) = ["vmid", "exclude"].into_iter().find(|key| job.contains_key(*key)) else { return true };
        let others: Vec<String> =
            listed_vms(job, key).filter(|other| *other != vmid).map(|id| id.to_string()).collect();
        if others.is_empty() {
            job.remove(key);
            return key == "exclude";
        }
        job.insert(key.into(), others.join(","));
        true
    });
}
