"""RabbitMQ: connections, queues, confirmed publishing and dead letters."""
