//! Tables. On a narrow screen the styles stack each row's cells, so each cell carries its column's heading.

use maud::{Markup, PreEscaped, html};

pub(super) fn table(headings: &[&str], rows: Markup) -> Markup {
    html! {
        div.table {
            table {
                thead { tr { @for heading in headings { th scope="col" { (heading) } } } }
                tbody { (with_labels(headings, &rows)) }
            }
        }
    }
}

/// Every `<` in markup starts a tag, because those in text and in attributes are escaped.
fn with_labels(headings: &[&str], rows: &Markup) -> Markup {
    let mut labelled = String::with_capacity(rows.0.len());
    let mut columns = headings.iter();
    for piece in rows.0.split_inclusive('<') {
        let (name, rest) = piece.split_at(piece.find([' ', '>']).unwrap_or(0));
        labelled.push_str(name);
        match name {
            "tr" => columns = headings.iter(),
            "th" => _ = columns.next(),
            "td" => labelled += &format!(" data-label=\"{}\"", html! { (columns.next().unwrap_or(&"")) }.0),
            _ => {}
        }
        labelled.push_str(rest);
    }
    PreEscaped(labelled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cell_gets_its_heading_and_text_stays_text() {
        let row = html! { tr { th { "a" } td.wide { "td <td>" } td { time { "tr b" } } } };
        let expected = "<tr><th>a</th><td data-label=\"B\" class=\"wide\">td &lt;td&gt;</td>\
                        <td data-label=\"&quot;C\"><time>tr b</time></td></tr>";
        assert_eq!(with_labels(&["A", "B", "\"C"], &html! { (row) (row) }).0, expected.repeat(2));
    }
}
