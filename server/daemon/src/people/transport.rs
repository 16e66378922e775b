//! The HTTP client that `openidconnect` is given. It follows no redirect, and bounds each answer in time and in size.

use std::error::Error;

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::{limits, tls};
use futures_util::future::BoxFuture;
use openidconnect::{AsyncHttpClient, HttpRequest, HttpResponse};
use reqwest::redirect::Policy;
use reqwest::{Client, Request};

use super::settings::{OidcSettings, is_loopback, is_private};

pub(super) struct Transport(Client);

impl Transport {
    pub fn new(settings: &OidcSettings) -> Result<Self, Problem> {
        tls::install_provider();
        let issuer = settings.issuer.url();
        let mut builder = Client::builder()
            .redirect(Policy::none())
            .timeout(limits::OIDC_ANSWER_TIME)
            .user_agent(format!("fleetd/{}", fleetd_shared::VERSION));
        if is_loopback(issuer) {
            builder = builder.no_proxy();
        }
        builder = match &settings.authorities {
            Some(authorities) => builder.tls_certs_only(authorities.clone()),
            // Plain HTTP must work on a system that has no roots.
            None if issuer.scheme() == "http" => builder.tls_certs_only([]),
            None => builder,
        };
        builder.build().map(Self).map_err(explain)
    }

    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, Problem> {
        let request = Request::try_from(request).map_err(explain)?;
        if !is_private(request.url()) {
            return Err(Problem::new(format!("it names {}, which is not HTTPS", request.url())));
        }
        let mut response = self.0.execute(request).await.map_err(explain)?;
        let mut answer = HttpResponse::new(Vec::new());
        *answer.status_mut() = response.status();
        *answer.headers_mut() = response.headers().clone();
        while let Some(piece) = response.chunk().await.map_err(explain)? {
            if answer.body().len() + piece.len() > limits::OIDC_ANSWER {
                let limit = limits::bytes(limits::OIDC_ANSWER);
                return Err(Problem::new(format!("its answer is over the limit of {limit}")));
            }
            answer.body_mut().extend_from_slice(&piece);
        }
        Ok(answer)
    }
}

impl<'c> AsyncHttpClient<'c> for Transport {
    type Error = Problem;
    type Future = BoxFuture<'c, Result<HttpResponse, Problem>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        Box::pin(self.send(request))
    }
}

fn explain(error: reqwest::Error) -> Problem {
    let cause = root_cause(&error);
    if cause.contains("certificate") {
        return Problem::new(cause).next("for a private CA, set oidc-ca-file");
    }
    Problem::new(cause)
}

/// The errors around it say only that a request has failed.
pub(super) fn root_cause(error: &dyn Error) -> String {
    std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string()
}
