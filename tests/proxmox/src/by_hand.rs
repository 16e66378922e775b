//! Requests that a test makes itself. They use the token, show in `Cluster::requests`, and meet faults like any other.

use std::sync::PoisonError;

use serde_json::Value;

use crate::http::{self, Refusal};
use crate::{StandIn, TOKEN};

impl StandIn {
    /// Makes a request such as `POST qemu/100/snapshot?snapname=a`, and waits for its task if it has one. A path that
    /// does not start with a slash is below `/nodes/pve-01`.
    pub fn run(&self, line: &str) -> Result<Value, String> {
        let answer = self.send(line)?;
        let exit = answer.as_str().filter(|text| text.starts_with("UPID:")).map(|upid| self.wait_for_task(upid));
        exit.filter(|exit| exit != "OK").map_or(Ok(answer), Err)
    }

    pub(crate) fn send(&self, line: &str) -> Result<Value, String> {
        let (method, path) = line.split_once(' ').ok_or("a request is a method and a path")?;
        let base = if path.starts_with('/') { "" } else { "/nodes/pve-01/" };
        let request = hyper::Request::builder()
            .method(method)
            .uri(format!("/api2/json{base}{path}"))
            .header("Authorization", format!("PVEAPIToken={TOKEN}"));
        let (head, ()) = request.body(()).map_err(|error| error.to_string())?.into_parts();
        http::handle(&self.shared, &head, Some(Default::default())).map_err(Refusal::into_text)
    }

    /// Returns its log and its exit status.
    pub(crate) fn wait_for_task(&self, upid: &str) -> String {
        let ended = self.shared.released.wait_while(self.shared.cluster(), |cluster| cluster.tasks[upid].is_none());
        ended.unwrap_or_else(PoisonError::into_inner).tasks[upid].clone().unwrap_or_default()
    }
}
