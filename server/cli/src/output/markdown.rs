//! An offline plan as a pull request's comment. Whoever opened the pull request wrote much of its text, so all such
//! text is inside fences, where it can format nothing and mention nobody.

use fleetd_daemon::api::OfflinePlan;
use fleetd_daemon::api::words::names;
use fleetd_shared::limits;
use fleetd_shared::text::{abridge, counted, printable};

use super::offline;

const HEADING: &str = "### fleetd offline plan\n\n";
const CUT: &str = "\nThis is cut to fit a comment. `fleetd plan --offline` prints all of it.\n";
/// Each try keeps this many lines of each item, and this many characters of each line.
const TRIES: [(usize, usize); 4] = [(usize::MAX, usize::MAX), (60, 300), (12, 200), (1, 200)];

struct Section {
    /// Markdown, with nobody's text in it.
    heading: String,
    language: &'static str,
    /// Each is some lines, of which the first says most.
    items: Vec<Vec<String>>,
}

pub fn plan(plan: &OfflinePlan) -> String {
    let single_lines = |lines: Vec<String>| lines.into_iter().map(|line| vec![line]).collect();
    let mut sections = vec![
        Section {
            heading: offline::DECLARATIONS.into(),
            language: "diff",
            items: single_lines(offline::declarations(&plan.declarations)),
        },
        Section {
            heading: offline::GUESSES.into(),
            language: "text",
            items: single_lines(offline::guesses(&plan.guesses)),
        },
    ];
    for group in &plan.groups {
        // An id has no backtick.
        let machines = format!("{} (`{}`)", counted(group.machines.len(), "machine"), names(&group.machines));
        let items = group.differences.iter().map(offline::lines).collect();
        sections.push(Section { heading: machines + &offline::own_names(group), language: "diff", items });
    }
    let warnings = plan.warnings.iter().map(|warning| lines_of(&warning.to_string())).collect();
    sections.push(Section { heading: "Warnings".into(), language: "text", items: warnings });
    fit(&offline::summary(plan).join(" "), &sections)
}

pub fn refusal(reason: &str) -> String {
    let items = reason.split("\n\n").map(lines_of).collect();
    fit("There is no plan.", &[Section { heading: "Why".into(), language: "text", items }])
}

fn lines_of(text: &str) -> Vec<String> {
    text.lines().map(String::from).collect()
}

/// Items lose their details before any is dropped, so that one long file hides no other change.
fn fit(summary: &str, sections: &[Section]) -> String {
    let mut document = String::new();
    for (number, (most_lines, longest)) in TRIES.into_iter().enumerate() {
        document = format!("{HEADING}{summary}\n");
        let mut is_whole = true;
        let mut waiting = sections.iter().filter(|section| !section.items.is_empty()).peekable();
        while let Some(section) = waiting.next() {
            let room = (limits::MARKDOWN - CUT.len()).saturating_sub(document.len());
            // At the last try, a section leaves room for those after it.
            let is_shared = number == TRIES.len() - 1 && waiting.peek().is_some();
            let (text, has_all) = section.within(if is_shared { room / 2 } else { room }, most_lines, longest);
            document.push_str(&text);
            is_whole &= has_all;
        }
        if number > 0 {
            document.push_str(CUT);
        }
        if is_whole {
            break;
        }
    }
    document
}

impl Section {
    /// Also says whether every item is there.
    fn within(&self, room: usize, most_lines: usize, longest: usize) -> (String, bool) {
        const FOR_THE_COUNT: usize = 40;
        let (mut body, mut fence_length, mut shown) = (String::new(), 3, 0);
        let frame = format!("\n**{}**\n\n{}\n\n", self.heading, self.language).len() + FOR_THE_COUNT;
        for item in &self.items {
            let text = shortened(item, most_lines, longest);
            // Only a run of backticks that is as long as the fence can end it.
            let needed = text.split(|c| c != '`').map(|run| run.len() + 1).fold(fence_length, usize::max);
            if frame + body.len() + text.len() + 2 * needed > room {
                break;
            }
            body.push_str(&text);
            (fence_length, shown) = (needed, shown + 1);
        }
        let missing = self.items.len() - shown;
        if shown == 0 {
            return (String::new(), false);
        }
        if missing > 0 {
            body.push_str(&format!("  … and {missing} more\n"));
        }
        let fence = "`".repeat(fence_length);
        (format!("\n**{}**\n\n{fence}{}\n{body}{fence}\n", self.heading, self.language), missing == 0)
    }
}

fn shortened(lines: &[String], most_lines: usize, longest: usize) -> String {
    let mut text = String::new();
    for line in lines.iter().take(most_lines) {
        // GitLab takes a line that starts with a slash for a command, and reads fences only roughly.
        text.extend(line.starts_with('/').then_some(' '));
        text.push_str(&abridge(&printable(line), longest));
        text.push('\n');
    }
    if lines.len() > most_lines && most_lines > 1 {
        text.push_str(&format!("      … and {} more\n", counted(lines.len() - most_lines, "line")));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn section(items: impl IntoIterator<Item = String>) -> Section {
        Section {
            heading: "Heading".into(),
            language: "diff",
            items: items.into_iter().map(|it| lines_of(&it)).collect(),
        }
    }

    /// The lines that are outside fences, by CommonMark's rule for where one ends.
    fn outside(document: &str) -> Vec<&str> {
        let (mut open, mut lines) = (None, Vec::new());
        for line in document.split(['\n', '\r']) {
            let ticks = line.trim_start().len() - line.trim_start().trim_start_matches('`').len();
            match open {
                None if ticks >= 3 => open = Some(ticks),
                None => lines.extend((!line.is_empty()).then_some(line)),
                Some(length) if ticks >= length => open = None,
                Some(_) => {}
            }
        }
        assert_eq!(open, None);
        lines
    }

    #[test]
    fn no_text_leaves_its_fence() {
        let text = "title\n ```\n@everyone <img src=x>\n`````\n/merge\nx\r```\r@all | a |";
        let document = fit("Summary.", &[section([text.to_owned()])]);
        assert_eq!(outside(&document), [HEADING.trim(), "Summary.", "**Heading**"]);
        assert!(document.contains("@everyone") && !document.contains("\n/"), "{document}");
    }

    #[test]
    fn a_long_item_hides_no_other_and_everything_fits() {
        let long = ["`".repeat(100_000), "first\n".to_owned() + &"é\u{1}\n".repeat(100_000), "last".to_owned()];
        let many = || section((0..20_000).map(|number| format!("state {number}")));
        for sections in [vec![section(long)], vec![many(), many(), section(["last".to_owned()])]] {
            let document = fit("Summary.", &sections);
            assert!(document.len() <= limits::MARKDOWN && document.contains("\nlast\n"), "{}", document.len());
            assert_eq!(outside(&document).last(), Some(&CUT.trim()));
        }
    }
}
