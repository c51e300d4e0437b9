-- Run by psql when the data volume is new. REPLICATION is only needed for RELAY_MODE=cdc.

\getenv orders_password ORDERS_DATABASE_PASSWORD
CREATE ROLE orders LOGIN REPLICATION PASSWORD :'orders_password';
CREATE DATABASE orders OWNER orders;
REVOKE CONNECT ON DATABASE orders FROM PUBLIC;

\getenv warehouse_password WAREHOUSE_DATABASE_PASSWORD
CREATE ROLE warehouse LOGIN REPLICATION PASSWORD :'warehouse_password';
CREATE DATABASE warehouse OWNER warehouse;
REVOKE CONNECT ON DATABASE warehouse FROM PUBLIC;
