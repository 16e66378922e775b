//! Finds what a template uses and fleetd lacks, in every branch, without rendering it.

use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Source};
use minijinja::machinery::{Token, tokenize};

use super::{Templates, filters, functions};

pub(crate) fn unsupported(templates: &Templates, source: &Arc<Source>) -> Vec<Diagnostic> {
    let syntax = templates.options.sls_dialect.for_template(source).unwrap_or_default().syntax();
    let (tokens, spans): (Vec<_>, Vec<_>) = tokenize(&source.text, false, syntax).map_while(Result::ok).unzip();
    let function =
        |name: &str| functions::names().all(|known| known != name).then(|| functions::unknown(templates, name));
    let found = (0..tokens.len()).filter_map(|at| {
        let lack = match &tokens[at..] {
            [Token::Ident("salt"), Token::BracketOpen, Token::Str(name), Token::BracketClose, Token::ParenOpen, ..] => {
                function(name)
            }
            [Token::Ident("salt"), Token::Dot, Token::Ident(module), Token::Dot, Token::Ident(name), ..] => {
                function(&format!("{module}.{name}"))
            }
            [Token::Pipe, Token::Ident(name), ..] => filters::lacking(name),
            _ => None,
        }?;
        let line = source.text[..spans[at].start_offset as usize].matches('\n').count() + 1;
        Some(Diagnostic { place: Some(Box::new(source.line(line).place())), ..lack })
    });
    found.take(1000).collect()
}
