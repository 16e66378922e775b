//! The metrics of the followed branch.

use super::page::Page;
use crate::api::GitStatus;

pub(super) fn add(page: &mut Page, status: Option<GitStatus>) {
    let Some(status) = status else { return };
    let state = status.latest.as_ref().map(|latest| latest.state);
    let flags = [
        ("git_fetch_failing", "Whether the last fetch of the branch failed.", status.fetch_failure.is_some()),
        (
            "git_commit_refused",
            "Whether the latest commit is refused, or came by a force push.",
            state.is_some_and(|state| state.is_failure()),
        ),
        (
            "git_commit_waiting",
            "Whether the latest commit waits for approval.",
            state.is_some_and(|state| state.needs_approval()),
        ),
    ];
    for (name, help, is_so) in flags {
        page.family(name, help).sample(&[], u8::from(is_so));
    }
    if let Some(fetched) = status.fetched {
        page.family("git_fetch_timestamp_seconds", "When a fetch last worked.").sample(&[], fetched.as_second());
    }
}
