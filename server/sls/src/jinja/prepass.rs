//! Turns the tags that only Salt or Jinja2 have into ones that minijinja parses. No line moves.

use std::ops::Range;

use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;

/// A longer chain of operators would make a syntax tree too deep to walk.
const CHAIN_TOKENS: usize = 5000;

/// `import_yaml … as name` becomes `import … as __loaded_yaml_name`, for the rewrite to finish.
pub(super) const LOADED: &str = "__loaded_";

/// Goes before an argument's name that minijinja would read as a constant, as in `f(true="yes")`.
pub(super) const KEYWORD: &str = "__keyword_";

type Edit = (Range<usize>, String);
type Lexeme<'a> = (Token<'a>, Span);

/// The error is the line of an expression that is too long.
pub(super) fn translate(text: &str, syntax: SyntaxConfig) -> Result<String, usize> {
    // What the lexer refuses is left as it is, for the parser to report.
    let tokens: Vec<Lexeme<'_>> = tokenize(text, false, syntax).map_while(Result::ok).collect();
    let is_break = |(token, _): &Lexeme<'_>| matches!(token, Token::Comma | Token::BlockEnd | Token::VariableEnd);
    if let Some(chain) = tokens.split(is_break).find(|chain| chain.len() > CHAIN_TOKENS) {
        return Err(text[..chain[1].1.start_offset as usize].matches('\n').count() + 1);
    }

    let tags = tokens.split(|(token, _)| matches!(token, Token::BlockStart)).skip(1);
    let tags =
        tags.filter_map(|rest| Some(&rest[..rest.iter().position(|(token, _)| matches!(token, Token::BlockEnd))?]));
    let mut edits: Vec<Edit> = tags.flat_map(tag_edits).collect();
    edits.extend(tokens.windows(3).filter_map(rename));
    edits.extend(tokens.iter().filter_map(|token| mend_escapes(text, token)));
    edits.sort_by_key(|(range, _)| range.start);

    let mut translated = String::with_capacity(text.len());
    let mut copied = 0;
    for (range, replacement) in edits {
        if range.start >= copied {
            let dropped_lines = text[range.clone()].matches('\n').count() - replacement.matches('\n').count();
            translated.extend([&text[copied..range.start], &replacement, &"\n".repeat(dropped_lines)]);
            copied = range.end;
        }
    }
    Ok(translated + &text[copied..])
}

fn from(first: &Span, last: &Span) -> Range<usize> {
    first.start_offset as usize..last.end_offset as usize
}

fn tag_edits(tag: &[Lexeme<'_>]) -> Vec<Edit> {
    let [(Token::Ident(keyword), start), rest @ ..] = tag else { return Vec::new() };
    let end = rest.last().map_or(start, |(_, span)| span);
    let becomes = |text: &str| vec![(from(start, start), text.to_owned())];
    match (keyword.split_once('_').unwrap_or((keyword, "")), rest) {
        // minijinja's own `do` takes only a call.
        (("do", ""), _) => becomes("set __ ="),
        (("endload", ""), []) => becomes("endset"),
        (("profile", ""), _) => vec![(from(start, end), "if true".into())],
        (("endprofile", ""), []) => becomes("endif"),
        (("if" | "elif" | "else" | "for", ""), [.., (Token::Colon, colon)]) => vec![(from(colon, colon), " ".into())],
        (("for", ""), _) => bracket_tuple(rest).unwrap_or_default(),
        (("load", format @ ("yaml" | "json" | "text")), [(Token::Ident("as"), _), (Token::Ident(name), _)]) => {
            vec![(from(start, end), format!("set {name} | load_{format}"))]
        }
        (("import", format @ ("yaml" | "json" | "text")), _) => {
            let target = rest.windows(2).rev().find_map(|pair| match pair {
                [(Token::Ident("as"), _), (Token::Ident(name), at)] => {
                    Some((from(at, at), format!("{LOADED}{format}_{name}")))
                }
                _ => None,
            });
            becomes("import").into_iter().chain(target).collect()
        }
        _ => Vec::new(),
    }
}

/// `for a in 1, 2` needs brackets in minijinja.
fn bracket_tuple(tag: &[Lexeme<'_>]) -> Option<Vec<Edit>> {
    let values = &tag[tag.iter().position(|(token, _)| matches!(token, Token::Ident("in")))? + 1..];
    let (mut depth, mut has_comma, mut last) = (0, false, None);
    for (token, span) in values {
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => depth += 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose => depth -= 1,
            Token::Ident("if" | "recursive") if depth == 0 => break,
            Token::Comma => has_comma |= depth == 0,
            _ => {}
        }
        last = Some(span.end_offset as usize);
    }
    let (first, last) = (values.first()?.1.start_offset as usize, last?);
    has_comma.then(|| vec![(first..first, "(".into()), (last..last, ")".into())])
}

/// minijinja reserves `self`, which Jinja2 lets templates use as any other name.
fn rename(tokens: &[Lexeme<'_>]) -> Option<Edit> {
    match tokens {
        [(Token::Dot, _), ..] => None,
        [_, (Token::Ident("self"), at), _] => Some((from(at, at), "__self".into())),
        [(Token::Comma | Token::ParenOpen, _), (Token::Ident(word @ ("true" | "false")), at), (Token::Assign, _)] => {
            Some((from(at, at), format!("{KEYWORD}{word}")))
        }
        _ => None,
    }
}

/// Python keeps the backslash of `\/`, which minijinja drops.
fn mend_escapes(text: &str, (token, at): &Lexeme<'_>) -> Option<Edit> {
    let written = text.get(from(at, at)).filter(|text| matches!(token, Token::String(_)) && text.contains(r"\/"))?;
    let pieces: Vec<String> = written.split(r"\\").map(|piece| piece.replace(r"\/", r"\\/")).collect();
    Some((from(at, at), pieces.join(r"\\")))
}
