//! What a server says about itself.

use fleetd_shared::sync::lock;

use crate::api::{Caller, Info, ServerInfo};
use crate::server::Server;

pub(crate) async fn info(server: &Server, caller: Caller) -> Info {
    let (keys, config) = (server.keyring.keys(), &server.config);
    Info {
        version: fleetd_shared::VERSION.into(),
        key: keys.current(),
        former_keys: keys.former(),
        fleet_id: server.fleet_id.to_string(),
        listen: config.listen,
        https: config.https,
        https_key: server.certificate.fingerprint(),
        data_dir: config.data_dir.display().to_string(),
        store: config.store.as_ref().map_or("embedded".into(), ToString::to_string),
        servers: servers(server),
        backups: { lock(&server.last_backup).clone() },
        caller,
        age_recipient: keys.secrets.recipient(),
        former_age_recipients: keys.secrets.former_recipients(),
        ssh_key: server.ssh_key.public.clone(),
        agents: server.agent_binaries.list().await.into_keys().collect(),
        linked: server.links.count(),
        temporary: server.local.is_some(),
        revision: server.revisions.newest(),
    }
}

fn servers(server: &Server) -> Vec<ServerInfo> {
    let (members, presence) = (server.cluster.members.borrow().clone(), server.presence.all());
    let describe = |(id, name)| {
        let this = id == server.cluster.id;
        let linked =
            if this { server.links.count() } else { presence.iter().filter(|(_, it)| it.server == id).count() };
        ServerInfo { name, leader: members.leader == Some(id), this, linked }
    };
    let mut servers: Vec<ServerInfo> = members.alive.clone().into_iter().map(describe).collect();
    servers.sort_by(|a, b| a.name.cmp(&b.name));
    servers
}
