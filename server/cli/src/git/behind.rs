//! Whether a checkout that lacks a published commit is behind. It may be only shallow, or the commit may have been a
//! trial from a branch that was squashed or dropped since. There is no I/O here.

use fleetd_daemon::api::{Checkout, RevisionInfo};

/// Where a repository has a commit.
#[derive(Clone, Copy, PartialEq)]
pub enum Found {
    InHistory,
    /// In the branch that this one pulls from.
    Upstream,
    /// It is here, and no branch or tag has it any more.
    Dropped,
    /// In another branch, or not here at all.
    Elsewhere,
}

/// A commit at which a shallow clone's history is cut off.
pub struct ShallowEnd {
    pub commit: String,
    pub committed: i64,
    pub parents: Vec<String>,
}

pub struct Position {
    pub checkout: Checkout,
    pub cut_at: Vec<ShallowEnd>,
}

impl Position {
    /// The newest revision that is no trial, if the checkout lacks it. `history` has the newest first.
    pub fn first_missed<'a>(
        &self,
        history: &'a [RevisionInfo],
        find: impl Fn(&str) -> Found,
    ) -> Option<&'a RevisionInfo> {
        for (index, revision) in history.iter().enumerate().filter(|(_, it)| it.rollback_of.is_none()) {
            let found = find(revision.commit.as_ref()?);
            if revision.checkout.as_ref().is_some_and(|theirs| self.may_pass_over(theirs, found)) {
                continue;
            }
            let has_it = found == Found::InHistory || self.is_cut_off_from(revision, &history[index + 1..]);
            return (!has_it).then_some(revision);
        }
        None
    }

    /// Whether what was published from that checkout was a trial, which this one need not have.
    fn may_pass_over(&self, theirs: &Checkout, found: Found) -> bool {
        let ours = &self.checkout;
        if theirs.is_main || found == Found::Upstream {
            return false;
        }
        let is_same_branch = theirs.branch.is_some() && theirs.branch == ours.branch;
        let has_moved_on = ours.committed >= theirs.committed;
        if !theirs.is_whole_fleet {
            return !is_same_branch || has_moved_on;
        }
        // The whole fleet runs it, so only the main branch replaces it, and only once that may have taken it in.
        theirs.branch.is_some()
            && ours.is_main
            && found != Found::InHistory
            && (has_moved_on || found == Found::Dropped)
    }

    /// Whether the revision's commit is in the part of the history that a shallow clone leaves out, as far as can be
    /// told: the history ends at a commit that is no older, and that is not known to come before it.
    fn is_cut_off_from(&self, revision: &RevisionInfo, earlier: &[RevisionInfo]) -> bool {
        let committed = revision.checkout.as_ref().map_or(revision.time.as_second(), |it| it.committed);
        let comes_before = |end: &ShallowEnd| {
            let was_published = earlier.iter().any(|it| it.commit.as_ref() == Some(&end.commit));
            let is_ancestor = revision.checkout.as_ref().is_some_and(|it| it.ancestors.contains(&end.commit));
            end.committed < committed || is_ancestor || (end.committed == committed && was_published)
        };
        let is_its_child = |end: &ShallowEnd| revision.commit.as_ref().is_some_and(|it| end.parents.contains(it));
        self.cut_at.iter().any(|end| is_its_child(end) || !comes_before(end))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn checkout(branch: &str, is_whole_fleet: bool, committed: i64) -> Checkout {
        let (is_main, branch) = (branch == "main", Some(branch.to_owned()).filter(|name| !name.is_empty()));
        Checkout { branch, is_main, is_whole_fleet, committed, ancestors: vec!["parent".into()] }
    }

    fn published(commit: &str, checkout: Option<Checkout>) -> RevisionInfo {
        let snapshot = fleetd_shared::digest::Digest::of("");
        let fields = json!({"number": 1, "snapshot": snapshot, "author": "ada", "commit": commit, "checkout": checkout,
            "time": "1970-01-01T00:00:30Z"});
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn a_trial_from_a_branch_holds_nobody_back_and_other_work_does() {
        use Found::{Dropped, Elsewhere, Upstream};
        for (what, (branch, is_whole_fleet), (our_branch, our_time), found, is_behind) in [
            ("not pulled", ("main", true), ("main", 10), Elsewhere, true),
            ("not pulled, with a commit of its own", ("main", false), ("main", 30), Elsewhere, true),
            ("a branch from an old main", ("main", true), ("topic", 30), Elsewhere, true),
            ("a canary, dropped", ("topic", false), ("main", 10), Elsewhere, false),
            ("a canary, detached", ("", false), ("", 10), Elsewhere, false),
            ("a canary, amended", ("topic", false), ("topic", 30), Elsewhere, false),
            ("a canary, later on the same branch", ("topic", false), ("topic", 10), Elsewhere, true),
            ("a canary, merged and only fetched", ("topic", false), ("main", 10), Upstream, true),
            ("everywhere, then squashed", ("topic", true), ("main", 30), Elsewhere, false),
            ("everywhere, then dropped here", ("topic", true), ("main", 10), Dropped, false),
            ("everywhere, and main is older", ("topic", true), ("main", 10), Elsewhere, true),
            ("everywhere, from a tag", ("", true), ("main", 30), Elsewhere, true),
        ] {
            let history = [published("theirs", Some(checkout(branch, is_whole_fleet, 20)))];
            let position = Position { checkout: checkout(our_branch, false, our_time), cut_at: Vec::new() };
            assert_eq!(position.first_missed(&history, |_| found).is_some(), is_behind, "{what}");
        }
    }

    #[test]
    fn a_canary_does_not_hide_what_was_published_before_it() {
        let history =
            [("canary", "topic"), ("work", "main")].map(|(id, on)| published(id, Some(checkout(on, false, 20))));
        let position = Position { checkout: checkout("main", false, 10), cut_at: Vec::new() };
        assert_eq!(position.first_missed(&history, |_| Found::Elsewhere), Some(&history[1]));
    }

    #[test]
    fn a_shallow_clone_is_behind_if_its_history_ends_before_the_published_commit() {
        let known = Some(checkout("main", true, 20));
        for (what, theirs, end, committed, parent, is_behind) in [
            ("later", &known, "end", 21, "other", false),
            ("its child, by a slow clock", &known, "end", 5, "theirs", false),
            ("earlier", &known, "end", 19, "other", true),
            ("its parent, by a fast clock", &known, "parent", 25, "other", true),
            ("published before, in the same second", &known, "before", 20, "other", true),
            ("made after an earlier release published", &None, "end", 31, "other", false),
            ("made before that", &None, "end", 29, "other", true),
        ] {
            let history = [published("theirs", theirs.clone()), published("before", None)];
            let cut_at = vec![ShallowEnd { commit: end.into(), committed, parents: vec![parent.into()] }];
            let position = Position { checkout: checkout("main", false, 99), cut_at };
            assert_eq!(position.first_missed(&history, |_| Found::Elsewhere).is_some(), is_behind, "{what}");
        }
    }
}
