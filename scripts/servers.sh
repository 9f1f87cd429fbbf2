# shellcheck shell=bash
# A MySQL and an OpenSearch on free loopback ports, with their data in one temporary folder.

SERVER_PACKAGES=(mysql-server=8.4 mysql-client=8.4 opensearch=2.19 openjdk=21 curl)
PROGRAMS=$TOOLS/servers
export CDC_TEST_PROGRAMS=$PROGRAMS/bin
# A link to the data folder of the servers that ./dev up left running.
KEPT=.dev/servers
START_SECONDS=240

sql() {
    "$PROGRAMS/bin/mysql" --no-defaults --socket "$SERVERS/mysql.sock" --user root \
        --default-character-set utf8mb4 "$@"
}

search() { "$PROGRAMS/bin/curl" --silent --fail --noproxy '*' "$ELASTICSEARCH_URL$1" "${@:2}"; }

# Sets SERVERS, and exports the servers' URLs. Those that it starts stop with the script.
use_servers() {
    install_packages servers "${SERVER_PACKAGES[@]}"
    if SERVERS=$(readlink $KEPT) && is_running mysql && is_running opensearch; then
        # shellcheck source=/dev/null
        source "$SERVERS/env"
        return
    fi
    stop_kept_servers
    say "Starting MySQL and OpenSearch"
    # Not under TMPDIR, which may be private, or too long for a socket's path.
    SERVERS=$(mktemp -d /tmp/cdc-run.XXXXXX)
    trap stop_servers EXIT
    trap 'exit 130' INT TERM HUP
    start_opensearch
    start_mysql
    await opensearch test -s "$SERVERS/opensearch/logs/http.ports" || give_up opensearch
    export ELASTICSEARCH_URL CDC_STATE=$SERVERS/state
    ELASTICSEARCH_URL=http://$(head -1 "$SERVERS/opensearch/logs/http.ports")
    await opensearch search "/_cluster/health?wait_for_status=yellow" || give_up opensearch
    # The tests have names of their own, so that they never meet a server meant for real work.
    export CDC_TEST_MYSQL=$SOURCE_URL CDC_TEST_ELASTICSEARCH=$ELASTICSEARCH_URL
    for name in {SOURCE,MYSQL,ELASTICSEARCH}_URL CDC_STATE CDC_TEST_{MYSQL,ELASTICSEARCH,SOURCES,PROGRAMS}; do
        echo "export $name=${!name}"
    done >"$SERVERS/env"
}

keep_servers() {
    mkdir -p "$(dirname $KEPT)"
    ln -sfn "$SERVERS" $KEPT
    trap - EXIT
}

stop_kept_servers() {
    SERVERS=$(readlink $KEPT) || return 0
    stop_servers
    rm $KEPT
}

stop_servers() {
    for server in mysql opensearch; do
        # Their data goes too, so there is nothing to shut down cleanly for.
        if is_running $server; then kill -KILL "$(<"$SERVERS/$server.pid")"; fi
        while is_running $server; do sleep 0.1; done
    done 2>/dev/null
    rm -rf "$SERVERS"
}

start_mysql() {
    local mysqld=("$PROGRAMS/bin/mysqld" --no-defaults --datadir="$SERVERS/mysql") port
    if ((EUID == 0)); then mysqld+=(--user=root); fi
    "${mysqld[@]}" --initialize-insecure >"$SERVERS/mysql.log" 2>&1 || give_up mysql
    # MySQL cannot choose a port, and exits where its port is taken.
    for _ in 1 2 3 4 5; do
        port=$((20000 + RANDOM % 12000))
        launch mysql "${mysqld[@]}" --bind-address=127.0.0.1 --port=$port --mysqlx=OFF \
            --socket="$SERVERS/mysql.sock" --innodb-buffer-pool-size=512M \
            --gtid-mode=ON --enforce-gtid-consistency=ON
        if await mysql sql --execute "DO 1"; then
            export SOURCE_URL=mysql://root@127.0.0.1:$port MYSQL_URL=mysql://root@127.0.0.1:$port/shop
            return
        fi
        is_running mysql && break
    done
    give_up mysql
}

start_opensearch() {
    local home=$PROGRAMS/libexec/opensearch own=$SERVERS/opensearch as_user=()
    mkdir -p "$home/plugins" "$own"/{logs,tmp}
    cp -R "$home/config" "$own"
    # Its JVM logs would go to the installed folder.
    sed -i.orig -e "s|logs/|$own/logs/|" "$own/config/jvm.options"
    if ((EUID == 0)); then
        chmod 711 "$SERVERS"
        chown -R nobody "$own"
        as_user=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups)
    fi
    launch opensearch "${as_user[@]}" env OPENSEARCH_JAVA_HOME="$PROGRAMS/lib/jvm" \
        OPENSEARCH_PATH_CONF="$own/config" OPENSEARCH_TMPDIR="$own/tmp" \
        "$home/bin/opensearch" -Epath.data="$own/data" -Epath.logs="$own/logs" \
        -Ediscovery.type=single-node -Enetwork.host=127.0.0.1 -Ehttp.port=0 -Etransport.port=0 \
        -Enode.portsfile=true -Ecluster.routing.allocation.disk.threshold_enabled=false
}

# launch SERVER COMMAND…: in a process group of its own, which a later Ctrl-C does not reach.
launch() {
    set -m
    (cd / && exec nohup "${@:2}") </dev/null >>"$SERVERS/$1.log" 2>&1 &
    set +m
    echo $! >"$SERVERS/$1.pid"
    disown
}

# The process must name the data folder, since its id may have gone to another.
is_running() {
    [[ -f $SERVERS/$1.pid && $(ps -ww -o args= -p "$(<"$SERVERS/$1.pid")") == *"$SERVERS"* ]]
}

# await SERVER COMMAND…: until the command succeeds, the server exits, or time is up.
await() {
    local deadline=$((SECONDS + START_SECONDS))
    until "${@:2}" >/dev/null 2>&1; do
        sleep 0.5
        is_running "$1" && ((SECONDS < deadline)) || return 1
    done
}

give_up() {
    tail -30 "$SERVERS/$1.log" >&2
    fail "$1 did not start; its log is above"
}
