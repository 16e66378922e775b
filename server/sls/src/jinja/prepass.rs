//! Turns the tags that only Salt or Jinja2 have into ones that minijinja parses. No line moves.

use std::ops::Range;
use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Source};
use minijinja::machinery::{Span, Token, tokenize};

use super::templates::syntax;

/// A longer chain of operators would make a syntax tree too deep to walk.
const CHAIN_TOKENS: usize = 5000;

type Edit = (Range<usize>, String);

pub(super) fn translate(source: &Arc<Source>) -> Result<String, Diagnostic> {
    let text = &source.text;
    // What the lexer refuses is left as it is, for the parser to report.
    let tokens: Vec<(Token<'_>, Span)> = tokenize(text, false, syntax()).map_while(Result::ok).collect();
    let is_break =
        |(token, _): &(Token<'_>, Span)| matches!(token, Token::Comma | Token::BlockEnd | Token::VariableEnd);
    if let Some(chain) = tokens.split(is_break).find(|chain| chain.len() > CHAIN_TOKENS) {
        let line = text[..chain[1].1.start_offset as usize].matches('\n').count() + 1;
        return Err(source.line(line).error("this expression is too long").hint("split it with `set`"));
    }

    let tags = tokens.split(|(token, _)| matches!(token, Token::BlockStart)).skip(1);
    let tags =
        tags.filter_map(|rest| Some(&rest[..rest.iter().position(|(token, _)| matches!(token, Token::BlockEnd))?]));
    let mut translated = String::with_capacity(text.len());
    let mut copied = 0;
    for (range, replacement) in tags.flat_map(edits) {
        let dropped_lines = text[range.clone()].matches('\n').count();
        translated.extend([&text[copied..range.start], &replacement, &"\n".repeat(dropped_lines)]);
        copied = range.end;
    }
    Ok(translated + &text[copied..])
}

fn edits(tag: &[(Token<'_>, Span)]) -> Vec<Edit> {
    let from = |first: &Span, last: &Span| first.start_offset as usize..last.end_offset as usize;
    let [(Token::Ident(keyword), start), rest @ ..] = tag else { return Vec::new() };
    let end = rest.last().map_or(start, |(_, span)| span);
    match (keyword.split_once('_').unwrap_or((keyword, "")), rest) {
        // minijinja's own `do` takes only a call.
        (("do", ""), _) => vec![(from(start, start), "set __ =".into())],
        (("endload", ""), []) => vec![(from(start, start), "endset".into())],
        (("load", format @ ("yaml" | "json" | "text")), [(Token::Ident("as"), _), (Token::Ident(name), _)]) => {
            vec![(from(start, end), format!("set {name} | load_{format}"))]
        }
        (("import", format @ ("yaml" | "json" | "text")), _) => {
            let (context, rest) = match rest {
                [rest @ .., (Token::Ident(word @ ("with" | "without")), _), (Token::Ident("context"), _)] => {
                    (*word, rest)
                }
                _ => ("without", rest),
            };
            let [.., (Token::Ident("as"), as_word), (Token::Ident(name), _)] = rest else { return Vec::new() };
            vec![
                (from(start, start), format!("set {name} | __load_imported('{format}') %}}{{% include")),
                (from(as_word, end), format!("{context} context %}}{{% endset")),
            ]
        }
        _ => Vec::new(),
    }
}
