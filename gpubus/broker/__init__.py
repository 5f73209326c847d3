"""The operator of the chart's Kafka broker."""
