//! What every handler gets.

use std::ops::Deref;
use std::sync::Arc;

use fleetd_shared::limits;
use tokio::sync::Semaphore;

use super::Certificate;
use super::console::Console;
use crate::address_limits::AddressLimits;
use crate::api::{AuditPage, AuditQuery, Caller};
use crate::error::Result;
use crate::inventory::Listings;
use crate::services::Services;

/// All the modules, and what the listeners keep in memory.
pub(crate) struct Server {
    services: Arc<Services>,
    pub certificate: Arc<Certificate>,
    pub console: Console,
    pub listings: Listings,
    pub blocking_queries: Semaphore,
    /// The connections of those who may read discovery.
    pub admitted: AddressLimits,
}

impl Server {
    pub async fn new(services: Arc<Services>) -> anyhow::Result<Self> {
        let server = Self {
            certificate: Arc::new(Certificate::load(&services.config, &services.keyring).await?),
            console: Console::default(),
            listings: Listings::default(),
            blocking_queries: Semaphore::new(limits::BLOCKING_QUERIES),
            admitted: AddressLimits::default(),
            services,
        };
        server.certificate.refresh(&server)?;
        Ok(server)
    }

    pub async fn audit_page(&self, query: AuditQuery, caller: &Caller) -> Result<AuditPage> {
        self.audit.page(query, caller, |id| self.registry.is_in_scope(caller.scope(), id)).await
    }
}

impl Deref for Server {
    type Target = Services;

    fn deref(&self) -> &Services {
        &self.services
    }
}

/// Runs a change to its end even if the client goes away, which would otherwise stop it between two writes.
pub async fn to_the_end<T: Send + 'static>(change: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(change).await?
}
